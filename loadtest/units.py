"""Times and rates, as people write and read them."""

import re

_SECONDS = {"us": 1e-6, "ms": 1e-3, "s": 1.0, "sec": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0}


def parse_seconds(text: str, *, bare_unit: str | None = None) -> float:
    """From `250ms`, `1.5s`, `10m` or `1h`. A bare number has `bare_unit`, or is refused."""
    match = re.fullmatch(r"(\d*\.?\d+)\s*([a-z]*)", text.strip().lower())
    if match and not match[2] and bare_unit is None:
        raise ValueError(f"give its unit, as in {match[1]}ms or {match[1]}s")
    if not match or (unit := match[2] or bare_unit) not in _SECONDS:
        raise ValueError("write a time such as 250ms, 1.5s, 10m or 1h")
    return float(match[1]) * _SECONDS[unit]


def format_number(value: float) -> str:
    """Three significant digits, and no exponent."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.{1 if value >= 9.995 else 2}f}"


def format_seconds(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{format_number(seconds)} s"
    return f"{format_number(seconds * 1e3)} ms"
