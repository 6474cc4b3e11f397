"""A workbook's number or date as the spreadsheet shows it. Under a format that is not known here, it is written in full."""

import datetime
import re
from decimal import ROUND_HALF_UP, Context, Decimal

_LITERAL = r'"[^"]*"|\\.|\[\$[^\]]*\]'
_INVISIBLE = r"[_*].|\[(?![hms]+\])[^\]]*\]"  # padding, colours and conditions
_NUMBER_CODE = re.compile(
    rf"(?P<literal>{_LITERAL})|{_INVISIBLE}|(?P<digits>\.?[#0?][#0?,.]*(?:E[-+]0+)?)|(?P<other>.)"
)
_DATE_CODE = re.compile(
    rf"(?P<literal>{_LITERAL})|{_INVISIBLE}|(?P<field>\[h+\]|am/pm|y+|m+|d+|h+|s+)|(?P<other>.)", re.I
)
_BY_LOCALE = ("mm-dd-yy", "m/d/yy h:mm")  # each reader's computer shows these in its own way, so they stay in ISO form
_DATE_FIELDS = {"yy": "%y", "yyyy": "%Y", "mmm": "%b", "mmmm": "%B", "ddd": "%a", "dddd": "%A", "am/pm": "%p"}


def _literal(code: re.Match) -> str:
    text = code["literal"] or code["other"] or ""
    if text.startswith("[$"):  # a currency and its locale
        return text[2:-1].partition("-")[0]
    return text.removeprefix("\\").strip('"') if code["literal"] else text


def _digits(value: Decimal, pattern: str) -> str:
    pattern, _, exponent = pattern.partition("E")
    value /= 1000 ** (len(pattern) - len(pattern.rstrip(",")))
    whole, _, fraction = pattern.rstrip(",").partition(".")
    if exponent:
        return f"{float(value):.{len(fraction)}E}"
    rounded = value.quantize(Decimal(10) ** -len(fraction), ROUND_HALF_UP, Context(prec=400))
    before, _, after = f"{rounded:{',' if ',' in whole else ''}f}".partition(".")
    after = after.rstrip("0").ljust(fraction.count("0"), "0")
    return before.lstrip("0").zfill(whole.count("0")) + (f".{after}" if after else "")


def show_number(value: float, number_format: str) -> str:
    in_full, sections = f"{value:.15g}", number_format.split(";")  # for positive numbers, negative ones, and zero
    section, sign = sections[0], "-" if value < 0 else ""
    if value < 0 and len(sections) > 1:
        section, sign = sections[1], ""
    if value == 0 and len(sections) > 2:
        section = sections[2]
    codes = list(_NUMBER_CODE.finditer(section))
    patterns, others = [code["digits"] for code in codes if code["digits"]], [code["other"] for code in codes]
    is_in_groups = len(patterns) > 1
    is_unknown = (
        "/" in others or re.search(r"\[[<>=]", number_format) or (is_in_groups and set("".join(patterns)) != {"0"})
    )
    if not patterns or is_unknown:
        return str(value) if isinstance(value, int) and abs(value) < 1e15 else in_full
    number = abs(Decimal(in_full)) * (100 if "%" in others else 1)
    if len(patterns) == 1:
        shown = [_digits(number, patterns[0])]
    else:  # digits in groups, as in a telephone number
        digits, shown = _digits(number, "0" * "".join(patterns).count("0")), []
        for pattern in reversed(patterns[1:]):
            digits, shown = digits[: -len(pattern)], [digits[-len(pattern) :], *shown]
        shown.insert(0, digits)
    if not "".join(shown).strip("0.,"):
        sign = ""
    return sign + "".join(shown.pop(0) if code["digits"] else _literal(code) for code in codes).strip()


def show_date(value: datetime.date | datetime.time | datetime.timedelta, number_format: str) -> str:
    if number_format in _BY_LOCALE:
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, datetime.timedelta):
        moment = datetime.datetime.min + abs(value)
    elif isinstance(value, datetime.time):
        moment = datetime.datetime.combine(datetime.date.min, value)
    else:
        moment = datetime.datetime.fromisoformat(value.isoformat())
    codes = list(_DATE_CODE.finditer(number_format.partition(";")[0]))
    fields = [code["field"].lower() for code in codes if code["field"]]
    is_negative = isinstance(value, datetime.timedelta) and value < datetime.timedelta()
    if is_negative or "mmmmm" in fields or any(re.match(r"[\w\[]", code["other"] or "", re.ASCII) for code in codes):
        return str(value)
    if not fields or fields == ["yyyy", "mm", "dd", "h", "mm", "ss"]:  # what programs give any date that they write
        return str(value).removesuffix(" 00:00:00")
    hour = (moment.hour % 12 or 12) if "am/pm" in fields else moment.hour
    numbers = {"y": moment.year, "m": moment.month, "d": moment.day, "h": hour, "s": moment.second}
    shown = []
    for before, field, after in zip(["", *fields], fields, [*fields[1:], ""], strict=False):
        if field in _DATE_FIELDS:
            shown.append(moment.strftime(_DATE_FIELDS[field]))
        elif field.startswith("["):
            shown.append(str((moment - datetime.datetime.min) // datetime.timedelta(hours=1)))
        elif field.startswith("m") and ("h" in before or "s" in after):
            shown.append(str(moment.minute).zfill(len(field)))
        else:
            shown.append(str(numbers[field[0]]).zfill(len(field)))
    return "".join(shown.pop(0) if code["field"] else _literal(code) for code in codes)
