"""JSON bodies of the page's routes. msgspec validates them, and encodes a long document in milliseconds."""

from typing import Any

import msgspec
from fastapi import Depends, Request, Response

from newtongue.errors import DataError


def parse_body(body_type: Any) -> Any:
    """Return a dependency that decodes the request's body as `body_type`."""

    async def decode_body(request: Request) -> Any:
        try:
            return msgspec.json.decode(await request.body(), type=body_type)
        except msgspec.DecodeError as error:
            raise DataError(f"invalid request: {error}") from error

    return Depends(decode_body)


def create_json_response(content: object, status_code: int = 200) -> Response:
    return Response(msgspec.json.encode(content, enc_hook=float), status_code, media_type="application/json")
