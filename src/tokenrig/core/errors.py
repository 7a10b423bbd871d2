"""The exception hierarchy. Each boundary (HTTP, the CLI, a worker's socket) translates it once."""

import msgspec

# Statuses which mean that the request itself is wrong, so retrying it anywhere would fail too.
OF_THE_REQUEST = (400, 413, 422)


class TokenrigError(Exception):
    """The work failed. The message names the cause and, where there is one, the remedy."""

    status = 500
    default_code: str | None = None
    # These are set for an error from a remote: its `type`, the seconds that it asked us to wait,
    # and the headers that we pass on to our client.
    kind: str | None = None
    retry_after: float | None = None
    headers: dict[str, str] | None = None

    def __init__(self, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.code = code or self.default_code


class InvalidInput(TokenrigError):
    """The request, the arguments or a file is wrong, and trying again won't help."""

    status = 400


class Unauthorized(InvalidInput):
    status = 401
    default_code = "invalid_api_key"


class CannotRun(InvalidInput):
    """This engine can't run this model. Another engine might."""

    default_code = "unsupported_model"


class Forbidden(InvalidInput):
    status = 403
    default_code = "forbidden"


class NotFound(InvalidInput):
    status = 404
    default_code = "not_found"


class ModelNotFound(InvalidInput):
    status = 404
    default_code = "model_not_found"


class Conflict(InvalidInput):
    status = 409
    default_code = "conflict"


class TooLarge(InvalidInput):
    status = 413
    default_code = "request_too_large"


class Overloaded(TokenrigError):
    status = 429
    default_code = "rate_limit_exceeded"


class Unavailable(TokenrigError):
    """A model could not be loaded, or its worker was lost."""

    status = 503
    default_code = "model_unavailable"


class Failure(msgspec.Struct, frozen=True):
    """An error on its way between processes."""

    status: int
    message: str
    param: str | None = None
    code: str | None = None
    # The name of the error's class, if the status doesn't determine it.
    named: str | None = None

    @classmethod
    def of(cls, error: TokenrigError) -> "Failure":
        # A lone surrogate, as from a file name that is not UTF-8, could not be sent.
        message = error.message.encode(errors="backslashreplace").decode()
        named = next((name for name, kind in _BY_NAME.items() if isinstance(error, kind)), None)
        return cls(error.status, message, error.param, error.code, named)

    def to_error(self) -> TokenrigError:
        if self.named is not None:
            return _BY_NAME[self.named](self.message, param=self.param, code=self.code)
        return error_with_status(self.status, self.message, param=self.param, code=self.code)


def error_with_status(
    status: int, message: str, *, param: str | None = None, code: str | None = None
) -> TokenrigError:
    error = _BY_STATUS.get(status, TokenrigError)(message, param=param, code=code)
    error.status = status
    return error


def unsupported(option: str, remedy: str) -> InvalidInput:
    return InvalidInput(
        f"'{option}' is not supported here. {remedy}", param=option, code="unsupported_parameter"
    )


_BY_NAME = {kind.__name__: kind for kind in (CannotRun, NotFound)}
_BY_STATUS = {
    kind.status: kind
    for kind in (
        InvalidInput,
        Unauthorized,
        Forbidden,
        ModelNotFound,
        Conflict,
        TooLarge,
        Overloaded,
        Unavailable,
    )
}
