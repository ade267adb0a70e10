"""Temporary storage of uploaded audio."""

import re
import shutil
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from fastapi import Request, UploadFile
from starlette.concurrency import run_in_threadpool

from newtongue.audio import AudioInfo, Recording
from newtongue.errors import AudioError
from newtongue.filesystem import translate_write_errors

MAX_UPLOAD_HOURS = 6


def read_upload_info(recording: Recording) -> AudioInfo:
    """Return the metadata of an uploaded file, or raise `AudioError` if it is too long or is not audio."""
    if (info := recording.read_info()).seconds > MAX_UPLOAD_HOURS * 3600:
        raise AudioError(f"{recording}: longer than {MAX_UPLOAD_HOURS} hours; use `newtongue transcribe`")
    return info


async def save_body(request: Request, path: Path) -> None:
    """Write the body of `request` to `path`, which does not exist afterwards if the upload fails."""
    try:
        with translate_write_errors(path.parent):
            path.parent.mkdir(parents=True, exist_ok=True)
            # An earlier upload of this name may be a hard link to a stored recording.
            path.unlink(missing_ok=True)
            with path.open("wb") as file:
                async for chunk in request.stream():
                    file.write(chunk)
    except BaseException:
        path.unlink(missing_ok=True)
        raise


@asynccontextmanager
async def save_upload(file: UploadFile, parent_directory: Path) -> AsyncIterator[Recording]:
    """Yield `file` as a recording in a private temporary directory. An `AudioError` names the client's filename."""
    with tempfile.TemporaryDirectory(dir=parent_directory) as directory:
        suffix = Path(file.filename or "").suffix
        filename = f"audio{suffix}" if re.fullmatch(r"\.\w{1,8}", suffix, re.ASCII) else "audio"
        recording = Recording(Path(directory, filename))

        def write_file() -> None:
            with translate_write_errors(parent_directory), recording.path.open("wb") as target:
                shutil.copyfileobj(file.file, target)
            read_upload_info(recording)

        try:
            await run_in_threadpool(write_file)
            yield recording
        except AudioError as error:
            raise AudioError(str(error).replace(str(recording), file.filename or "the upload")) from error
