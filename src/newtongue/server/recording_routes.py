"""The routes under `/api/recordings`: one document's lines, audio and downloads."""

from typing import Annotated, Any

from fastapi import APIRouter, Header, Request, Response
from msgspec.structs import replace

from newtongue.errors import DataError
from newtongue.server.downloads import render_download
from newtongue.server.drafting import Drafter
from newtongue.server.editing import ConflictError, Edit, apply_edits
from newtongue.server.middleware import sign_path
from newtongue.server.playback import create_audio_response
from newtongue.server.project import Project
from newtongue.server.serialization import create_json_response, parse_body
from newtongue.storage.document_schema import Document
from newtongue.storage.search_index import delete_indexed_files, get_cache_directory


def create_router(project: Project, drafter: Drafter) -> APIRouter:
    router, documents = APIRouter(prefix="/api/recordings/{key}"), project.documents

    @router.get("")
    def get_recording(request: Request, key: str, since: int = -1) -> Response:
        audio_path = f"/api/recordings/{key}/audio"
        audio_url = f"{audio_path[1:]}?signature={sign_path(request.app.state.page_token, audio_path)}"
        return create_json_response(_serialize_changes(documents.read_document(key), since) | {"audio_url": audio_url})

    @router.delete("", status_code=204)
    def delete_recording(key: str) -> None:
        # A damaged document can be deleted too, though its audio's name is then unknown.
        audio_paths = list((documents.directory / key).glob("*")) if key in documents.list_keys() else []
        documents.delete_document(key)
        directories = [get_cache_directory(project.model.name)]
        delete_indexed_files(
            [*directories, project.store.search_directory] if project.store else directories, audio_paths
        )

    @router.post("/edits")
    def edit_lines(key: str, edits: Annotated[list[Edit], parse_body(list[Edit])], since: int = -1) -> Response:
        """`conflicts` has the stored line, or `None`, for each edit that conflicts. If any does, none is applied."""
        try:
            document, conflicts = documents.update_document(key, lambda latest: apply_edits(latest, edits)), {}
        except ConflictError as error:
            document, conflicts = documents.read_document(key), error.lines
        return create_json_response(_serialize_changes(document, since) | {"conflicts": conflicts})

    @router.post("/lines/{line_id}/draft", status_code=204)
    def draft_line(key: str, line_id: str) -> None:
        def request_draft(document: Document) -> Document:
            line = next((line for line in document.lines if line.id == line_id), None)
            if not line or not line.is_replaceable:
                raise DataError("the line has been corrected, checked or deleted")
            if not project.can_transcribe(line.language):
                raise DataError(f"the model has not been trained on {line.language or 'any language'} yet")
            lines = (replace(other, task="draft") if other is line else other for other in document.lines)
            return replace(document, lines=tuple(lines))

        documents.update_document(key, request_draft)

    @router.get("/peaks")
    def get_peaks(key: str) -> Response:
        return Response(documents.read_peaks(key), media_type="application/octet-stream")

    @router.get("/audio")
    def get_audio(key: str, range_header: Annotated[str, Header(alias="range")] = "") -> Response:
        return create_audio_response(documents.get_audio_path(key), documents.read_document(key).duration, range_header)

    @router.get("/download")
    def download_transcript(key: str, format: str) -> Response:
        document = drafter.align_pending_lines(key)
        filename, text = render_download(document, format, documents.get_annotation_path(key), project)
        return create_json_response({"filename": filename, "text": text})

    return router


def _serialize_changes(document: Document, since: int) -> dict[str, Any]:
    """Return the lines that changed after the revision `since`, and the identifiers of all lines."""
    return {
        "revision": document.revision,
        "line_ids": [line.id for line in document.lines],
        "lines": [line for line in document.lines if line.revision > since],
    }
