"""The one exception, with the vendor's status codes."""

import re

from ..kernels.operands import TABLE

ACLNN_ERR_PARAM_NULLPTR = 161001
ACLNN_ERR_PARAM_INVALID = 161002
ACLNN_ERR_INNER_TILING_ERROR = 561002
_LABELS = {row.name: row.label for row in TABLE if row.label}


class MoeFinalizeError(ValueError):
    """A refused call. `code` is the status that the vendor's operator would return."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(code, message)  # both, so that it survives pickling between ranks
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.message} (error {self.code})"


class ToolError(MoeFinalizeError):
    """A refusal by the tuner or a command, to which the vendor's codes mean nothing."""

    def __str__(self) -> str:
        return self.message


def label(name: str) -> str:
    """What users call an operand or an option."""
    return _LABELS.get(name, name)


def renamed(error: MoeFinalizeError, names: dict[str, str]) -> MoeFinalizeError:
    """The same error, in the words of an interface that calls its arguments otherwise."""
    return MoeFinalizeError(error.code, re.sub(r"[\w.]*\w", lambda word: names.get(word[0], word[0]), error.message))


def missing(name: str) -> MoeFinalizeError:
    return MoeFinalizeError(ACLNN_ERR_PARAM_NULLPTR, f"{label(name)}: expected a tensor, got None")


def invalid(name: str, expected: object, got: object) -> MoeFinalizeError:
    return MoeFinalizeError(ACLNN_ERR_PARAM_INVALID, f"{label(name)}: expected {expected}, got {got}")


def mismatched(name: str, expected: object, got: object) -> MoeFinalizeError:
    return MoeFinalizeError(ACLNN_ERR_INNER_TILING_ERROR, f"{label(name)}: expected {expected}, got {got}")


def cannot(cause_and_cure: str) -> ToolError:
    return ToolError(ACLNN_ERR_PARAM_INVALID, cause_and_cure)
