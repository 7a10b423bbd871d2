"""One error tree. Each border (HTTP, the command line, a worker's pipe) translates it once."""

import msgspec


class TokenrigError(Exception):
    """The work failed. The message names the cause and, where there is one, the remedy."""

    status = 500
    default_code: str | None = None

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


class Forbidden(InvalidInput):
    status = 403
    default_code = "forbidden"


class ModelNotFound(InvalidInput):
    status = 404
    default_code = "model_not_found"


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

    @classmethod
    def of(cls, error: TokenrigError) -> "Failure":
        # A lone surrogate, as from a file name that is not UTF-8, could not be sent.
        message = error.message.encode(errors="backslashreplace").decode()
        return cls(error.status, message, error.param, error.code)

    def to_error(self) -> TokenrigError:
        kind = _BY_STATUS.get(self.status, TokenrigError)
        return kind(self.message, param=self.param, code=self.code)


_BY_STATUS = {
    kind.status: kind
    for kind in (
        InvalidInput,
        Unauthorized,
        Forbidden,
        ModelNotFound,
        TooLarge,
        Overloaded,
        Unavailable,
    )
}
