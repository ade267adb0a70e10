"""Construction and startup of the ASGI application."""

import secrets
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from urllib.parse import quote

import numpy as np
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from newtongue.api import Model
from newtongue.audio import SAMPLE_RATE
from newtongue.config import ServeOptions
from newtongue.errors import DataError, NewtongueError, WriteError
from newtongue.server import openai_routes, project_routes, recording_routes, search_routes, upload_routes
from newtongue.server.batcher import RequestBatcher
from newtongue.server.drafting import Drafter
from newtongue.server.jobs import TrainingJobManager
from newtongue.server.middleware import AccessControlMiddleware, create_error_response, is_loopback, normalize_origin
from newtongue.server.project import Project
from newtongue.storage.documents import NotFoundError
from newtongue.storage.scratch import ScratchDirectory

MIN_TOKEN_LENGTH = 8
# A browser keeps an audio response open for as long as it is paused.
SHUTDOWN_TIMEOUT_SECONDS = 3


def create_app(model: Model, options: ServeOptions) -> FastAPI:
    loopback_only = is_loopback(options.host)
    if not loopback_only and len(options.token or "") < MIN_TOKEN_LENGTH:
        raise DataError(
            f"--host {options.host} is reachable from other machines; set NEWTONGUE_TOKEN or --token to at least "
            f"{MIN_TOKEN_LENGTH} characters, which clients must then send"
        )
    origins = [options.allow_origin] if isinstance(options.allow_origin, str) else options.allow_origin
    allowed_origins = set(map(normalize_origin, origins))
    project, uploads = Project(model, options), ScratchDirectory()
    batcher, drafter, jobs = RequestBatcher(model), Drafter(project), TrainingJobManager(project)

    @asynccontextmanager
    async def manage_lifespan(_: FastAPI) -> AsyncIterator[None]:
        drafter.start()
        yield
        jobs.cancel_job()
        for resource in (drafter, batcher, uploads, project.scratch):
            resource.close()

    # FastAPI's documentation pages load scripts from the network.
    app = FastAPI(lifespan=manage_lifespan, docs=None, openapi_url=None)
    app.include_router(openai_routes.create_router(batcher, uploads.path))
    app.include_router(project_routes.create_router(project, jobs))
    app.include_router(recording_routes.create_router(project, drafter))
    app.include_router(search_routes.create_router(project))
    app.include_router(upload_routes.create_router(project))
    app.mount("/", StaticFiles(directory=Path(__file__).with_name("page"), html=True))
    for error_class in (HTTPException, RequestValidationError, NewtongueError, ClientDisconnect):
        app.add_exception_handler(error_class, _handle_error)
    app.state.project, app.state.jobs = project, jobs
    app.state.page_token = options.token or secrets.token_urlsafe(24)
    app.add_middleware(
        AccessControlMiddleware,
        loopback_only=loopback_only,
        api_token=options.token,
        page_token=app.state.page_token,
        max_upload_bytes=int(options.upload_limit * 10**6),
        max_pending_uploads=options.queue,
        allowed_origins=allowed_origins,
    )
    return app


def run_server(model: Model, options: ServeOptions, on_listening: Callable[[str], object]) -> None:
    """Serve requests until the process is interrupted. `on_listening` receives the page's URL, with its token."""
    app = create_app(model, options)
    if app.state.project.can_transcribe("") or not app.state.project.store:
        # Load the weights and compile the beam search before the first request.
        model.transcribe(np.sin(np.arange(SAMPLE_RATE) ** 1.5) * np.hanning(SAMPLE_RATE), model.languages[:1])
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    with socket.create_server((options.host, options.port), family=family) as listener:
        # With Nagle's algorithm, a response's body waits 40 ms for the acknowledgment of its headers.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        host = f"[{options.host}]" if family == socket.AF_INET6 else options.host
        # A browser sends a URL's fragment neither to the server nor in a Referer header.
        on_listening(f"http://{host}:{listener.getsockname()[1]}/#token={quote(app.state.page_token, safe='')}")
        config = uvicorn.Config(
            app, log_level="warning", server_header=False, timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS
        )
        uvicorn.Server(config).run([listener])


def _handle_error(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return create_error_response(error.status_code, error.detail)
    if isinstance(error, RequestValidationError):
        message = "; ".join(f"{detail['loc'][-1]}: {detail['msg']}" for detail in error.errors())
        return create_error_response(400, message)
    if isinstance(error, WriteError):
        return create_error_response(507, str(error))
    return create_error_response(404 if isinstance(error, NotFoundError) else 400, str(error))
