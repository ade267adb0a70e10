from datetime import time, timedelta

import numpy as np
import openpyxl
import pyarrow.parquet
import pytest
import soundfile

from newtongue import DataError
from newtongue.audio import SAMPLE_RATE
from newtongue.data import ReadOptions, read_languages, read_text, read_utterances
from newtongue.data.readers.splits import infer_split
from newtongue.data.readers.spreadsheet import read_spreadsheet

EXPECTED = [("a.wav", 0.5, 2.0, "ɓa, ce", "s1"), ("b.wav", 61.5, 63.0, "NA", "s2")]
TSV = "path\ttext\tspeaker\tstart\tend\nclips/a.wav\tɓa, ce\ts1\t0.5\t2\nclips/b.wav\tNA\ts2\t61.5\t63\n"


@pytest.fixture
def write_file(tmp_path):
    (tmp_path / "clips").mkdir()
    for name in ("a.wav", "b.wav"):
        (tmp_path / "clips" / name).touch()

    def write_file(text, name="data.tsv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write_file


def summarize_utterances(utterances):
    return [
        (utterance.audio.path.name, utterance.audio.start, utterance.audio.end, utterance.text, utterance.speaker)
        for utterance in utterances
    ]


@pytest.mark.parametrize(
    ("text", "name", "encoding"),
    [
        (TSV, "data.tsv", "utf-8"),
        (TSV.replace("\n", "\r\n"), "DATA.TSV", "utf-8-sig"),
        (TSV.replace("\n", "\r"), "data.txt", "utf-16"),
        ("Field trip, June\n\n" + TSV.replace("\nclips/b", "\n\t\t\t\t\n\nclips/b"), "data.tsv", "utf-8"),
        (TSV.replace("clips/", "clips\\").replace("path\ttext", " File Name\tTRANSCRIPTION"), "data.tsv", "utf-8"),
        (TSV.replace("clips/", "").replace("ɓa, ce", '"ɓa, ce"'), "data.tsv", "utf-8"),
        ("sep=;\n" + TSV.replace("\t", ";").replace(".5", ",5"), "data.csv", "utf-8"),
        (TSV.replace("ɓa, ce", '"ɓa, ce"').replace("\t", ",").replace("61.5", "0:01:01.5"), "data.csv", "utf-8"),
        (
            '{"audio_filepath": "clips/a.wav", "text": "ɓa, ce", "speaker": "s1", "offset": 0.5, "duration": 1.5}\n\n'
            '{"audio": {"path": "clips/b.wav"}, "sentence": "NA", "client_id": "s2", "start": 61.5, "end": 63}\n',
            "data.jsonl",
            "utf-8-sig",
        ),
    ],
)
def test_table_dialects_give_the_same_utterances(write_file, text, name, encoding):
    assert summarize_utterances(read_utterances(write_file(text, name, encoding))) == EXPECTED


def test_unclosed_quote_in_tsv_is_literal(write_file):
    utterances = read_utterances(write_file('path\tsentence\na.wav\t"ba\nb.wav\tce"\n'))
    assert [utterance.text for utterance in utterances] == ['"ba', 'ce"']


def test_quoted_tsv_cell_may_contain_tabs_and_newlines(write_file):
    utterances = read_utterances(write_file('path\ttext\tspeaker\na.wav\t"a\t""b""\nc"\ts\nb.wav\t"d" e\t'))
    assert [utterance.text for utterance in utterances] == ['a\t"b"\nc', '"d" e']
    assert [utterance.location.line for utterance in utterances] == [2, 4]


def test_first_row_fixes_the_base_directory(write_file, tmp_path, monkeypatch):
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "c.wav").touch()
    monkeypatch.chdir(tmp_path / "other")
    assert len(read_utterances(write_file("path\ttext\nc.wav\tx\n"))) == 1
    with pytest.raises(DataError, match="line 3: there is no audio file"):
        read_utterances(write_file("path\ttext\na.wav\tx\nc.wav\ty\n"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.wav,hello\n", "no column names found"),
        ("path,text\nc.wav,x\n", r"line 2: there is no audio file .*c\.wav"),
        ("path,text\na.wav,x\n,y\n", "line 3: the row names no audio file"),
        ("path,text\na.wav,x, y\n", "line 2: 3 cells under 2"),
        ('path,text\na.wav,"x\nb.wav,y\n', 'line 2: a " is never closed'),
        ("path,text,text\na.wav,x,y\n", "two columns are named 'text'"),
        ("path,text,start\na.wav,x,soon\n", "line 2: the start 'soon' is not a time"),
        ('path,text,start\na.wav,x,"1,234.5"\n', "line 2: the start '1,234.5' is not a time"),
        ("path,text,start,end\na.wav,x,,2\n", "line 2: the start is empty but the end is 2"),
        ('{"path": "a.wav", "text": "x", "start": null, "end": 2}', "line 1: the start is empty"),
        ("path,text,start,end\na.wav,x,3,2\n", "line 2: the end"),
        ('{"path": "a.wav", "text": "x"}\n{"path": \n', "line 2: not JSON"),
        ("path,text\n", "contains no recordings"),
    ],
)
def test_invalid_table_error_includes_the_line_and_reason(write_file, text, message):
    with pytest.raises(DataError, match=message):
        read_utterances(write_file(text, "data.csv"))


def test_omitted_times_default_to_the_file_boundaries(write_file):
    (no_start_column,) = read_utterances(write_file("path\ttext\tend\na.wav\tx\t2\n"))
    (empty_times,) = read_utterances(write_file("path\ttext\tstart\tend\na.wav\tx\t\t\n"))
    assert (no_start_column.audio.start, no_start_column.audio.end) == (0, 2)
    assert (empty_times.audio.start, empty_times.audio.end) == (0, None)


def test_nfc_and_nfd_speaker_names_are_one_speaker(write_file):
    utterances = read_utterances(write_file("path\ttext\tspeaker\na.wav\tx\tZo\u00e9\nb.wav\ty\tZoe\u0301\n"))
    assert {utterance.speaker for utterance in utterances} == {"Zo\u00e9"}


@pytest.mark.parametrize(("speaker", "expects_warning"), [("Ada.", True), ("Adam", False)])
def test_similar_speaker_names_stay_distinct_with_a_warning(write_file, caplog, speaker, expects_warning):
    corpora = read_languages({"hau": write_file(f"path\ttext\tspeaker\na.wav\tx\tAda\nb.wav\ty\t{speaker}\n")})
    assert [utterance.speaker for utterance in corpora["hau"]] == ["Ada", speaker]
    assert (f"different speakers ('Ada' and {speaker!r})" in caplog.text) == expects_warning


def test_legacy_encoding_is_rejected(write_file):
    with pytest.raises(DataError, match="line 2: the file is not UTF-8"):
        read_utterances(write_file("path\ttext\na.wav\tcafé\n", encoding="cp1252"))


def test_directory_pairs_audio_with_sidecar_transcripts(write_file, tmp_path):
    with pytest.raises(DataError, match=r"no recording has a \.txt"):
        read_utterances(tmp_path)
    write_file("ɓa ce", "clips/a.TXT", "utf-8-sig")
    write_file("", "clips/._a.wav")
    pairs = [(utterance.audio.path.name, utterance.text) for utterance in read_utterances(tmp_path)]
    assert pairs == [("a.wav", "ɓa ce"), ("b.wav", "")]


def test_language_comes_from_the_label_or_the_language_column(write_file):
    mixed = write_file("path\ttext\tlanguage\na.wav\tx\thau\nb.wav\ty\tzh-HK\n", "a=b.tsv")
    unlabeled = write_file(TSV)

    def count_utterances(data):
        return {label: len(utterances) for label, utterances in read_languages(data).items()}

    assert count_utterances(mixed) == {"hau": 1, "zh-HK": 1}
    assert count_utterances([f"hau={mixed}", f"hau={unlabeled}"]) == {"hau": 3}
    assert count_utterances({"hau": [mixed, unlabeled]}) == {"hau": 3}
    for data, message in [
        (unlabeled, "which language"),
        (f"yor={mixed}", "not yor"),
        (f"../x={unlabeled}", "invalid language label"),
    ]:
        with pytest.raises(DataError, match=message):
            count_utterances(data)


@pytest.mark.parametrize(
    ("header", "times"),
    [
        ("start (sec)\tend (sec)", "1.5\t4"),
        ("start_ms\tend_ms", "1500\t4000"),
        ("Begin Time - hh:mm:ss.ms\tEnd Time - hh:mm:ss.ms", "00:00:01.500\t00:00:04.000"),
        ("Begin Time - ss.msec\tEnd Time - ss.msec", "1.5\t4"),
        ("Begin Time - msec\tDuration - msec", "1500\t2500"),
        ("onset\toffset", "1,5\t4"),
        ("tmin\ttmax", "1.5\t4"),
        ("t_start\ttime_end", "1.5\t4"),
        ("segmentStartSeconds\tsegmentEndSeconds", "1.5\t4"),
        ("start_sample\tstart\tend", "24000\t1.5\t4"),
    ],
)
def test_time_columns_are_read_in_the_unit_of_their_name(write_file, header, times):
    (utterance,) = read_utterances(write_file(f"path\ttext\t{header}\na.wav\tx\t{times}\n"))
    assert (utterance.audio.start, utterance.audio.end) == (1.5, 4)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path;text;von;bis\na.wav;x;0;1\nb.wav;y;0;1\na.wav;z;1;2\n", "line 4: .* in line 2, .*'von', 'bis'"),
        ("path;text;start;bis\na.wav;x;0;1\na.wav;z;1;2\n", "no start and end were recognized"),
        ("path;text;von;end\na.wav;x;0;1\na.wav;z;1;2\n", "no start and end were recognized"),
        ("path;text;start_sample;end_sample\na.wav;x;0;16000\n", "'start_sample' counts sample"),
        ("path;text;start_ms;end_ms\na.wav;x;0;4,000\n", "'4,000' is ambiguous"),
        ('{"path": "a.wav", "text": ["x", "y"]}', "the text is a list"),
    ],
)
def test_table_that_would_pair_the_wrong_audio_and_text_is_rejected(write_file, text, message):
    with pytest.raises(DataError, match=message):
        read_utterances(write_file(text))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"path": "a.wav", "text": NaN, "speaker": NaN, "start": NaN}', ""),
        ("path,text,speaker\na.wav,#N/A,NaN\n", ""),
        ("path,text\na.wav,nan\n", "nan"),
    ],
)
def test_missing_values_are_not_words(write_file, text, expected):
    assert summarize_utterances(read_utterances(write_file(text))) == [("a.wav", 0, None, expected, "")]


def test_title_that_is_a_column_name_is_not_the_header(write_file):
    assert len(read_utterances(write_file("Recording\n" + TSV), ReadOptions(transcribed=False))) == 2


def test_utf16_without_a_byte_order_mark_is_rejected(write_file):
    with pytest.raises(DataError, match="not UTF-8"):
        read_text(write_file("ba ce", "a.txt", "utf-16-le"))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("train_dev", "dev"),
        ("traindev", "dev"),
        ("train_nodev", "train"),
        ("train_no_dev", "train"),
        ("cv-valid-train.csv", "train"),
        ("test-clean", "test"),
    ],
)
def test_split_is_inferred_from_a_compound_name(name, expected):
    assert infer_split(name) == expected


@pytest.mark.parametrize("unassigned", ["unassigned", ""])
def test_spontaneous_speech_trains_only_on_its_training_rows(write_file, tmp_path, unassigned):
    (tmp_path / "clips").rename(tmp_path / "audios")
    rows = ["audio_file\ttranscription\tlanguage\tsplit", "a.wav\tx\tA Name\ttrain", f"b.wav\ty\tA Name\t{unassigned}"]
    corpora = read_languages(write_file("\n".join(rows), "ss-corpus-xx.tsv"), ReadOptions(split="train"))
    assert [utterance.text for utterance in corpora["xx"]] == ["x"]


@pytest.mark.parametrize(
    ("is_embedded", "start", "end", "expected_seconds"),
    [(True, 2.5, 6.5, 4), (True, 130, 133.5, 4), (True, 1, 2, 1), (False, 2.5, 6.5, 4), (False, 1, 4, 3)],
)
def test_clip_that_is_already_cut_is_not_cut_again(tmp_path, is_embedded, start, end, expected_seconds):
    soundfile.write(tmp_path / "a.wav", np.zeros(4 * SAMPLE_RATE), SAMPLE_RATE)
    audio = {"bytes": (tmp_path / "a.wav").read_bytes() if is_embedded else None, "path": "a.wav"}
    row = {"audio": audio, "begin_time": start, "end_time": end, "raw_text": "x"}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "a.parquet")
    (utterance,) = read_utterances(tmp_path / "a.parquet")
    assert len(utterance.audio.load()) == expected_seconds * SAMPLE_RATE


def write_workbook(path, sheets):
    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


def test_workbook_gives_the_same_utterances_as_a_tsv(write_file, tmp_path):
    header = [None, "Path", "Text", "Speaker", "Start", "End"]
    sheets = {
        "Notes": [["recorded in June"]],
        "Train": [["Field trip"], [], header, [None, "a.wav", "ɓa, ce", "s1", 0.5, 2, "a comment"]],
        "Test": [header, [], [None, "b.wav", "NA", "s2", timedelta(seconds=61.5), time(0, 1, 3)]],
    }
    utterances = read_spreadsheet(write_workbook(tmp_path / "DATA.XLSX", sheets), ReadOptions())
    assert summarize_utterances(utterances) == EXPECTED
    assert [(utterance.split, utterance.location.line) for utterance in utterances] == [("train", 4), ("test", 3)]


def test_invalid_workbook_error_gives_the_reason(write_file, tmp_path):
    clock_rows = [["path", "text", "start", "end"], ["a.wav", "x", time(0, 0), time(1, 23)]]
    for path, message in [
        (write_workbook(tmp_path / "a.xlsx", {"a": clock_rows}), "row 2: the time 01:23:00 is ambiguous"),
        (write_workbook(tmp_path / "b.xlsx", {"a": [["path", "notes"]]}), "no column names found for the text"),
        (write_file(TSV, "c.xlsx"), "cannot be read as a workbook"),
    ]:
        with pytest.raises(DataError, match=message):
            read_spreadsheet(path, ReadOptions())


def test_alternative_transcripts_of_one_file_can_be_checked_but_not_trained_on(write_file, caplog):
    table_path = write_file("path\ttext\na.wav\tx\na.wav\ty\n")
    assert [utterance.text for utterance in read_utterances(table_path, ReadOptions(errors=[]))] == ["x", "y"]
    assert "add and evaluate refuse this table" in caplog.text
    with pytest.raises(DataError, match="has another transcript"):
        read_utterances(table_path)
