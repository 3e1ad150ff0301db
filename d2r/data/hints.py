"""How a message names the reader option that fixes a problem."""


def option(keyword: str, value: object = ..., source: str | None = None) -> str:
    """``box_format='xyxy' (--box-format ssd=xyxy)``: the Python keyword, then the command-line flag."""
    flag = f"--{keyword.replace('_', '-')}"
    if value is ...:
        return f"{keyword}= ({flag})"
    if isinstance(value, dict):
        typed = ",".join(f"{old}:{new}" for old, new in value.items())
    else:
        typed = {True: "yes", False: "no"}[value] if isinstance(value, bool) else str(value)
    typed = f"{source}={typed}" if source else typed
    return f"{keyword}={value!r} ({flag} {repr(typed) if ' ' in typed else typed})"
