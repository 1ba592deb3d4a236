"""Single S3 requests. s3fs supplies the credentials and settings, but not the retries."""

from __future__ import annotations

import os
from typing import Any
from urllib.parse import urlsplit

from botocore import exceptions as boto
from fsspec.asyn import sync

from .connection import TRANSIENT_STATUSES, Connection, RefusedError
from .http import is_dropped_transfer
from .parts import Part

# A server that stops reading a body trips no socket timeout, so each attempt has a deadline.
ATTEMPT_SECONDS = 60.0
SLOWEST_BYTES_PER_SECOND = 32_000
_TRANSIENT_CODES = frozenset(
    {
        "BadDigest",
        "ConditionalRequestConflict",
        "IncompleteBody",
        "InternalError",
        "OperationAborted",
        "RequestTimeout",
        "SlowDown",
        "XAmzContentSHA256Mismatch",
    }
)
_AMAZON = (".amazonaws.com", ".amazonaws.com.cn", ".api.aws")
# By default these add checksum headers, which many servers other than Amazon's refuse.
_CHECKSUM_SETTINGS = ("request_checksum_calculation", "response_checksum_validation")
_CREDENTIALS = "Check the credentials in storage_options or the environment, and their rights"


class ReplyError(Exception):
    """The server answered with an error."""

    def __init__(self, response: dict[str, Any]) -> None:
        details = response.get("Error", {})
        self.status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        self.name = details.get("Code") or str(self.status)
        super().__init__(f"{self.name}: {details.get('Message') or ''}".rstrip(".: "))


class S3Connection(Connection):
    def request(
        self, method: str, *, body: bytes | Part | None = None, **parameters: Any
    ) -> dict[str, Any]:
        """One attempt. Only `NoSuchKey` is a `FileNotFoundError`."""
        driver, size = self.driver, 0
        if isinstance(body, Part):
            parameters["Body"], size = body.reader(), body.length
        elif body is not None:
            parameters["Body"], size = body, len(body)
        if "Metadata" in parameters:
            parameters["Metadata"] |= driver.s3_additional_kwargs.get("Metadata", {})
        try:
            return driver.call_s3(method, driver.req_kw, timeout=_deadline(size), **parameters)
        except Exception as error:
            # s3fs turns replies into OSErrors, in which a conflict looks like a bad argument.
            cause = error if isinstance(error, boto.ClientError) else error.__cause__
            if isinstance(cause, boto.ClientError):
                reply = ReplyError(cause.response)
                raise (FileNotFoundError() if reply.name == "NoSuchKey" else reply) from None
            if isinstance(error, FileNotFoundError):
                raise RefusedError(f"the driver needs a file that is missing ({error})") from None
            raise

    def body(self, response: dict[str, Any]) -> bytes:
        stream = response["Body"]

        async def read() -> bytes:
            async with stream:
                return await stream.read()

        return sync(self.driver.loop, read, timeout=_deadline(response.get("ContentLength", 0)))

    def is_transient(self, error: BaseException) -> bool:
        if isinstance(error, ReplyError):
            return error.name in _TRANSIENT_CODES or error.status in TRANSIENT_STATUSES
        if isinstance(error, boto.SSLError):
            return False
        dropped = boto.ConnectionError | boto.HTTPClientError | boto.IncompleteReadError
        return (
            isinstance(error, dropped) or is_dropped_transfer(error) or super().is_transient(error)
        )

    def explain(self, error: Exception) -> str:
        if isinstance(error, boto.NoCredentialsError):
            return (
                "no credentials were found. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
                "pass key and secret (anon=True for a public bucket) in storage_options"
            )
        if not isinstance(error, ReplyError):
            return super().explain(error)
        if error.name == "NoSuchBucket":
            return "the bucket does not exist. Create it first"
        if error.status in (401, 403):
            return f"access is denied ({error}). {_CREDENTIALS}"
        if error.status == 507:
            return f"the store is full ({error})"
        return f"the server answered {error}"

    def _connect(self) -> Any:
        driver = super()._connect()
        driver.retries = 1
        ours = {"retries": {"total_max_attempts": 1}, "max_pool_connections": 32}
        driver.config_kwargs = ours | driver.config_kwargs
        try:
            client = driver.s3.meta
        except FileNotFoundError as error:
            raise RefusedError(f"the driver needs a file that is missing ({error})") from None
        # Only the client knows the endpoint, which a profile or the environment may have set.
        if not (urlsplit(client.endpoint_url).hostname or "").endswith(_AMAZON):
            for name in _CHECKSUM_SETTINGS:
                if name not in driver.config_kwargs and f"AWS_{name.upper()}" not in os.environ:
                    setattr(client.config, name, "when_required")
        return driver


def _deadline(size: int) -> float:
    return ATTEMPT_SECONDS + size / SLOWEST_BYTES_PER_SECOND
