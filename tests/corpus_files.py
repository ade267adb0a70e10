"""Helpers that write corpus and annotation files with third-party libraries, and summarize what is read back."""

import numpy as np
import pympi
import soundfile
from praatio import textgrid

from newtongue.data import ReadOptions, read_utterances


def summarize_utterances(utterances):
    """Return `(file_name, start, end, text)` for each utterance."""
    return [
        (utterance.audio.path.name, utterance.audio.start, utterance.audio.end, utterance.text)
        for utterance in utterances
    ]


def read_texts(source, **options):
    return [utterance.text for utterance in read_utterances(source, ReadOptions(**options))]


def write_files(directory, files):
    """Write a mapping from relative paths to str or bytes, and return `directory`."""
    for name, contents in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return directory


def write_elan(path, intervals, child_tiers, offset_ms=0, media_name="talk.wav"):
    """Write a `ref` tier of `intervals`. `child_tiers` maps each child tier's name to a function of the text."""
    eaf = pympi.Eaf()
    eaf.remove_tier("default")
    eaf.add_linked_file(f"file:///C:/Field%20work/{media_name}", f"./old/{media_name}", "audio/x-wav", offset_ms)
    eaf.add_linguistic_type("child", "Symbolic_Association", timealignable=False)
    eaf.add_tier("ref")
    for name in child_tiers:
        eaf.add_tier(name, "child", "ref")
    for index, (start, end, text) in enumerate(intervals):
        start_ms, end_ms = round(1000 * start) - offset_ms, round(1000 * end) - offset_ms
        eaf.add_annotation("ref", start_ms, end_ms, f"story.{index}")
        for name, transform in child_tiers.items():
            eaf.add_ref_annotation(name, "ref", (start_ms + end_ms) // 2, transform(text))
    eaf.to_file(str(path))
    return path


def write_textgrid(path, tiers, end=70, format="long_textgrid"):
    grid = textgrid.Textgrid()
    for name, intervals in tiers.items():
        grid.addTier(textgrid.IntervalTier(name, intervals, 0, end))
    grid.save(str(path), format, includeBlankSpaces=True)
    return path


def write_elan_tiers(path, tiers, media_names=("talk.wav",)):
    """Write independent tiers of `(start, end, text)`. The part of a tier name after `@` is its participant."""
    eaf = pympi.Eaf()
    eaf.remove_tier("default")
    for name in media_names:
        eaf.add_linked_file(f"file:///elsewhere/{name}", f"./{name}", "audio/x-wav")
    for name, intervals in tiers.items():
        eaf.add_tier(name, part=name.partition("@")[2] or None)
        for start, end, text in intervals:
            eaf.add_annotation(name, round(1000 * start), round(1000 * end), text)
    path.parent.mkdir(parents=True, exist_ok=True)
    eaf.to_file(str(path))
    return path


def write_audio(path, seconds, *channels):
    """Write 8 kHz audio. Each of `channels` lists the `(start, end, amplitude)` of its tones."""
    times = np.arange(round(8000 * seconds)) / 8000
    columns = [
        sum(
            (amplitude * np.sin(2000 * times) * ((start <= times) & (times < end)) for start, end, amplitude in tones),
            0 * times,
        )
        for tones in channels or [[(0, seconds, 0.1)]]
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.stack(columns, axis=1), 8000)
    return path


def edit_annotations(path, tier_name, texts):
    """Set the text of a tier's lines by index, and save the file through pympi or praatio, as an editor would."""
    if path.suffix == ".eaf":
        eaf = pympi.Eaf(str(path), suppress_version_warning=True)
        aligned, references = eaf.tiers[tier_name][:2]
        annotations, text_index = (aligned, 2) if aligned else (references, 1)
        for index, text in texts.items():
            key = list(annotations)[index]
            annotations[key] = (*annotations[key][:text_index], text, *annotations[key][text_index + 1 :])
        path.unlink()
        eaf.to_file(str(path))
        return
    grid = textgrid.openTextgrid(str(path), includeEmptyIntervals=False)
    # The marks of a `checked` tier take their times from the utterances.
    lines = grid.getTier(tier_name.removesuffix(" checked").replace("checked", "utterance")).entries
    for index, text in texts.items():
        grid.getTier(tier_name).insertEntry((*lines[index][:2], text), "replace", "silence")
    grid.save(str(path), "short_textgrid", includeBlankSpaces=True)
