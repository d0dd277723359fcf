"""Reaches a cluster through the admin's own kubectl, so that every way of logging in works."""

import subprocess
from collections.abc import Sequence
from typing import Generic, TypeVar

import msgspec
from msgspec import Struct

from dra_driver.model.errors import DriverError

T = TypeVar("T")


class Forbidden(DriverError):
    pass


class _List(Struct, Generic[T]):
    items: tuple[T, ...]


class Kubectl:
    def __init__(self, flags: Sequence[str]) -> None:
        self._command = ["kubectl", *flags]

    def namespace(self) -> str:
        """That of the context."""
        return self._output("config", "view", "--minify", "-o=jsonpath={..namespace}").decode() or "default"

    def list(self, resource: str, kind: type[T], namespace: str | None, *flags: str) -> tuple[T, ...]:
        scope = f"--namespace={namespace}" if namespace else "--all-namespaces"
        listed = self._output("get", resource, scope, "-o=json", *flags)
        try:
            found: _List[T] = msgspec.json.decode(listed, type=_List[kind])  # type: ignore[valid-type]
        except msgspec.DecodeError as error:
            raise DriverError(f"kubectl's list of {resource} makes no sense: {error}") from None
        return found.items

    def exec(self, namespace: str, pod: str, container: str, words: Sequence[str]) -> int:
        """No shell is involved at either end, so each word arrives as it is."""
        target = f"--namespace={namespace}", f"--container={container}", pod
        return self._run(["exec", *target, "--", *words], capture=False).returncode

    def _output(self, *words: str) -> bytes:
        done = self._run(words, capture=True)
        if done.returncode:
            said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise (Forbidden if "(Forbidden)" in said else DriverError)(
                f"kubectl {words[0]} {words[1]}: {said}"
            )
        return done.stdout

    def _run(self, words: Sequence[str], *, capture: bool) -> "subprocess.CompletedProcess[bytes]":
        try:
            return subprocess.run([*self._command, *words], capture_output=capture, check=False)
        except OSError as error:
            raise DriverError(f"kubectl cannot be started: {error.strerror}. Put it on your PATH.") from None
