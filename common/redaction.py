"""Remove local paths and credentials from settings that are to be published."""

import re
from pathlib import PureWindowsPath
from typing import Any

# Matches from the start of an absolute, home or parent path to the end of the text, since paths may contain spaces.
# Places365's class names, such as /b/bedroom, are excluded.
_LOCAL_PATH = re.compile(
    r"(?<![^\s:=('\"])(file://|~\w*[\\/]|\.\.[\\/]|[A-Za-z]:[\\/]|\\\\|(?<!:)//|"
    r"/(?![/\s]|$|([a-z])/\2\w*(/\w+)?$)).*"
)
_URL = re.compile(r"(https?://)(?:[^/]*@)?([^?#]*).*")


class PathRedactor:
    """Copies JSON-like content, replacing a path such as `/home/ann/dino` with `local:dino`.

    The mapping is injective, so references between names stay valid. A URL loses its credentials and its query
    string, which may contain a token.
    """

    def __init__(self) -> None:
        self._name_by_path: dict[str, str] = {}

    def __call__(self, content: Any) -> Any:
        if isinstance(content, dict):
            return {self(key): self(value) for key, value in content.items()}
        if isinstance(content, list):
            return [self(item) for item in content]
        if not isinstance(content, str):
            return content
        url = _URL.fullmatch(content)
        return url[1] + url[2] if url else _LOCAL_PATH.sub(self._redact_match, content)

    def _redact_match(self, match: re.Match[str]) -> str:
        name = f"local:{PureWindowsPath(match[0]).name}"  # splits at both / and \
        if name in self._name_by_path.values():
            name += f"-{len(self._name_by_path) + 1}"
        return self._name_by_path.setdefault(match[0], name)
