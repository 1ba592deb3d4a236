"""A prefix in an S3 bucket."""

from __future__ import annotations

import os
import random
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any

from ...schema.errors import StorageError
from .base import DirEntry, PendingUpload, is_plain_name, temporary_name
from .connection import CLEANUP_SECONDS
from .local import STALE_CLAIM_SECONDS
from .parts import Part, send_parts
from .remote import RemoteStore, part_size
from .s3_client import ReplyError, S3Connection

# Marks each object with the call that wrote it. After a lost reply, that tells our own write
# from another writer's, even one of the same bytes.
_WRITER = "roptim-writer"
_CURSORS = {
    "list_objects_v2": ("ContinuationToken",),
    "list_multipart_uploads": ("KeyMarker", "UploadIdMarker"),
    "list_parts": ("PartNumberMarker",),
}


class S3Store(RemoteStore):
    _connection: S3Connection

    def entries(self) -> list[DirEntry]:
        prefix, found = self._key(""), []
        for page in self._pages("list_objects_v2", Prefix=prefix, Delimiter="/"):
            for item in page.get("CommonPrefixes", ()):
                found.append(DirEntry(item["Prefix"][len(prefix) : -1], True, 0, None))
            for item in page.get("Contents", ()):
                modified = item["LastModified"].timestamp()
                found.append(DirEntry(item["Key"][len(prefix) :], False, item["Size"], modified))
        return sorted({entry for entry in found if is_plain_name(entry.name)})

    def tree(self, most_requests: int) -> dict[str, dict[str, str]]:
        prefix = self._key("")
        found: dict[str, dict[str, str]] = {}
        for number, page in enumerate(self._pages("list_objects_v2", Prefix=prefix), 1):
            if number == most_requests and page.get("IsTruncated"):
                return {}
            for item in page.get("Contents", ()):
                folder, _, name = item["Key"][len(prefix) :].partition("/")
                if is_plain_name(name):
                    version = f"{item['ETag']}/{item['Size']}" if item.get("ETag") else ""
                    found.setdefault(folder, {})[name] = version
        return found

    def write(self, name: str, chunks: Iterable[bytes | memoryview], size: int) -> None:
        self._call("write", name, lambda: self._check_free(name), FileExistsError)
        mark = os.urandom(16).hex()
        try:
            if size > part_size(size):
                self._write_parts(name, chunks, size, mark)
            else:
                send_parts(chunks, size, part_size(size), lambda _, b: self._put(name, b, mark))
        except BaseException:
            with suppress(StorageError):
                self._call("remove", name, lambda: self._undo(name, mark), patience=CLEANUP_SECONDS)
            raise

    def commit(self, name: str, data: bytes, *, overwrite: bool) -> None:
        if not overwrite:  # Some servers ignore the condition, and this spares a file even there.
            self._call("write", name, lambda: self._check_free(name), FileExistsError)
        mark = os.urandom(16).hex()
        if not self._put(name, data, mark, exclusive=not overwrite):
            self._put_under_claim(name, data, mark)

    def remove(self, name: str) -> None:
        def remove() -> None:
            with suppress(FileNotFoundError):
                self._request("delete_object", Key=self._key(name))

        self._call("remove", name, remove)

    def pending_uploads(self) -> list[PendingUpload]:
        prefix, found = self._key(""), []
        pages = list(self._pages("list_multipart_uploads", Prefix=prefix))
        if prefix and _headers(pages[0]).get("server") == "MinIO":
            pages = list(self._pages("list_multipart_uploads"))  # It takes a prefix as a whole key.
        for upload in (upload for page in pages for upload in page.get("Uploads", ())):
            if upload["Key"].startswith(prefix):
                with suppress(FileNotFoundError):  # It has ended meanwhile.
                    path = upload["Key"][len(prefix) :]
                    found.append(PendingUpload(path, upload["UploadId"], self._last_active(upload)))
        return sorted(found)

    def abort_upload(self, upload: PendingUpload) -> None:
        abort = partial(self._abort, Key=self._key(upload.path), UploadId=upload.upload_id)
        self._call("abort an upload in", None, abort)

    def _key(self, name: str) -> str:
        return "/".join((*self._parts, name))

    def _request(self, method: str, **parameters: Any) -> dict[str, Any]:
        return self._connection.request(method, Bucket=self._root.partition("://")[2], **parameters)

    def _pages(self, method: str, **parameters: Any) -> Iterator[dict[str, Any]]:
        def fetch() -> dict[str, Any]:
            try:
                return self._request(method, **parameters)
            except ReplyError as error:
                if error.name == "NoSuchUpload":
                    raise FileNotFoundError from None
                raise

        expected = [FileNotFoundError] if "UploadId" in parameters else []
        while True:
            page = self._call("list", None, fetch, *expected)
            yield page
            if not page.get("IsTruncated"):
                return
            first, *others = _CURSORS[method]  # Directory buckets give only the first.
            parameters[first] = page[f"Next{first}"]
            parameters |= {name: page[f"Next{name}"] for name in others if f"Next{name}" in page}

    def _head(self, name: str) -> dict[str, Any] | None:
        try:
            return self._request("head_object", Key=self._key(name))
        except FileNotFoundError:
            return None
        except ReplyError as error:
            if error.status == 404:
                return None
            raise

    def _size(self, name: str) -> int:
        if head := self._head(name):
            return int(head["ContentLength"])
        # A reply to HEAD has no body to say that it is the bucket that is missing.
        self._request("list_objects_v2", Prefix=self._key(""), MaxKeys=1)
        raise FileNotFoundError

    def _range(self, name: str, offset: int, length: int) -> bytes:
        span = f"bytes={offset}-{min(offset + length, 1 << 62) - 1}"
        try:
            response = self._request("get_object", Key=self._key(name), Range=span)
        except ReplyError as error:
            if error.status == 416:
                return b""
            raise
        data = self._connection.body(response)
        return data if "ContentRange" in response else data[offset : offset + length]

    def _start(self, name: str, limit: int) -> bytes:
        return self._range(name, 0, limit)

    def _fill(self, name: str, offset: int, view: memoryview) -> None:
        if offset >= 1 << 62 or len(data := self._range(name, offset, len(view))) < len(view):
            raise EOFError
        view[:] = data

    def _check_free(self, name: str) -> None:
        if self._head(name):
            raise FileExistsError

    def _is_ours(self, name: str, mark: str) -> bool:
        metadata = (self._head(name) or {}).get("Metadata", {})
        return any(key.lower() == _WRITER and value == mark for key, value in metadata.items())

    def _undo(self, name: str, mark: str) -> None:
        if self._is_ours(name, mark):
            self._request("delete_object", Key=self._key(name))

    def _put(self, name: str, data: bytes | Part, mark: str, exclusive: bool = False) -> bool:
        """False if the write is `exclusive`, and the server has no conditional writes."""
        fields = {"body": data} | ({"IfNoneMatch": "*"} if exclusive else {})

        def put() -> bool:
            try:
                self._request("put_object", Key=self._key(name), Metadata={_WRITER: mark}, **fields)
            except ReplyError as error:
                if exclusive and (error.status == 501 or error.name == "NotImplemented"):
                    return False
                if error.status != 412:
                    raise
                if not self._is_ours(name, mark):
                    raise FileExistsError from None
            return True

        return self._call("write", name, put, FileExistsError)

    def _put_under_claim(self, name: str, data: bytes, mark: str) -> None:
        """Write a claim, then list. Of two writers who do so, at least one sees the other's."""
        pause = 0.05
        while True:
            claim = temporary_name(name)
            try:
                self._put(claim, b"", mark)
                claims = {
                    entry.name: entry.modified or 0.0
                    for entry in self.entries()
                    if entry.name.startswith(f"{name}.") and entry.name.endswith(".tmp")
                }
                now = claims.pop(claim, time.time())  # on the server's clock
                # After the listing, since a winner removes its claim only once its file is there.
                self._call("write", name, lambda: self._check_free(name), FileExistsError)
                if all(now - made > STALE_CLAIM_SECONDS for made in claims.values()):
                    self._put(name, data, mark)
                    return
            finally:
                with suppress(StorageError):
                    self.remove(claim)
            time.sleep(random.SystemRandom().uniform(0, pause))
            pause = min(2 * pause, 4.0)

    def _write_parts(
        self, name: str, chunks: Iterable[bytes | memoryview], size: int, mark: str
    ) -> None:
        key = self._key(name)
        begin = partial(self._request, "create_multipart_upload", Key=key, Metadata={_WRITER: mark})
        begun = self._call("write", name, begin)
        upload = {"Key": key, "UploadId": begun["UploadId"]}
        receipt_keys = ("ETag", f"Checksum{begun.get('ChecksumAlgorithm')}")

        def send(number: int, part: Part) -> dict[str, Any]:
            fields = upload | {"PartNumber": number, "body": part}
            reply = self._call("write", name, lambda: self._request("upload_part", **fields))
            return {"PartNumber": number} | {k: reply[k] for k in receipt_keys if k in reply}

        def complete() -> None:
            try:
                self._request("complete_multipart_upload", MultipartUpload=receipts, **upload)
            except ReplyError:
                if not self._is_ours(name, mark):
                    raise

        try:
            receipts = {"Parts": send_parts(chunks, size, part_size(size), send)}
            self._call("write", name, complete)
        except BaseException:
            with suppress(StorageError):
                self._call("write", name, lambda: self._abort(**upload), patience=CLEANUP_SECONDS)
            raise

    def _abort(self, **upload: str) -> None:
        try:
            self._request("abort_multipart_upload", **upload)
        except ReplyError as error:
            if error.name != "NoSuchUpload":
                raise

    def _last_active(self, upload: dict[str, Any]) -> float:
        """On our clock, so that a server whose own is wrong cannot make a live upload look old."""
        latest, skew = upload["Initiated"], 0.0
        for page in self._pages("list_parts", Key=upload["Key"], UploadId=upload["UploadId"]):
            latest = max([latest, *(part["LastModified"] for part in page.get("Parts", ()))])
            with suppress(KeyError, ValueError):
                skew = time.time() - parsedate_to_datetime(_headers(page)["date"]).timestamp()
        return min(latest.timestamp() + skew, time.time())


def _headers(response: dict[str, Any]) -> dict[str, str]:
    return response["ResponseMetadata"]["HTTPHeaders"]
