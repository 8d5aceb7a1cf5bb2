"""Split delimited text into records and fields, and detect its separator.

The parser accepts records that RFC 4180 does not allow. It is slow, so `delimited.py` uses it only
for a sample, and for the records that Polars would misread.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from torchlogit.common.errors import InputError
from torchlogit.tables.io.headers import HEADER_SEARCH_ROWS, count_expected_names

WHITESPACE = " "
"""As a separator, any run of spaces and tabs."""
NO_SEPARATOR = "\x1f"
"""The separator of a file with one column: a control character that text does not contain."""

# Database exports with these separators often quote nothing, so a quote can be an ordinary
# character.
_RARELY_QUOTED = "\t|"
# The contents of a quoted field, in each style of escaping a quote.
_DOUBLED_QUOTE_CONTENTS = r'(?:[^"]++|"")*+'
_BACKSLASH_QUOTE_CONTENTS = r'(?:[^"\\]++|\\"|\\)*+'  # As R's write.table escapes a quote.

SAMPLE_RECORD_COUNT = 2 * HEADER_SEARCH_ROWS
"""The number of records sampled to detect the layout. It extends below any possible header."""

_SEPARATORS = ",", "\t", ";", "|"  # In order of preference.
_NAMED_SEPARATORS = {"\\t": "\t", "tab": "\t", "space": WHITESPACE, "whitespace": WHITESPACE}
# A field that another separator would split. A decimal comma does not count.
_UNSPLIT_FIELD = re.compile(r"(?!\s*[-+]?[\d.]+,\d+\s*$).*?(?:[,;\t|]|\S {2,}\S)")
_MAX_SCORED_FIELDS = 2000  # Bounds the time for a wide table.
# In space-separated text, a field count is frequent if this fraction of the records have it.
_MIN_FREQUENT_FRACTION = 0.1


class Record(NamedTuple):
    """The fields of one row, which may span several lines."""

    fields: list[str]
    end: int
    """The offset of the next record."""
    has_literal_quote: bool = False
    """Whether an unquoted field contains a quote."""
    has_unclosed_quote: bool = False
    """Whether such a field starts with a quote that it does not close."""


class RecordParser:
    """Parses text that ends in a newline. `field_count` resolves ambiguous records, if known."""

    def __init__(self, separator: str, field_count: int | None = None) -> None:
        self.separator, self.field_count = separator, field_count
        self.allows_unclosed_quotes = separator in _RARELY_QUOTED
        self._escaped = escaped = rf"\x{ord(separator):02x}"
        if separator == WHITESPACE:
            self._field_patterns = self._compile_patterns(r" \t", "", r"[ \t]*+\n|[ \t]++")
            self._single_space_patterns = self._compile_patterns(" ", "", r"[ \n]")
        else:
            self._field_patterns = self._compile_patterns(escaped, " *+", rf"[{escaped}\n]")

    @staticmethod
    def _compile_patterns(separators: str, padding: str, terminator: str) -> list[re.Pattern[str]]:
        """Return a field pattern per escape style, with groups (quoted, unquoted, terminator)."""
        return [
            re.compile(rf'(?:{padding}"({body})"{padding}|([^{separators}\n]*+))({terminator})')
            for body in (_DOUBLED_QUOTE_CONTENTS, _BACKSLASH_QUOTE_CONTENTS)
        ]

    def get_field_pattern(self) -> str:
        """Return the pattern of a field that Polars parses as `parse_record` does."""
        excluded = self._escaped if self.allows_unclosed_quotes else ""
        tab = r"\t" if self.separator == WHITESPACE else ""
        return rf'(?:(?:"[^"{excluded}]*")+|[^"{self._escaped}{tab}\n]*)'

    def parse_records(self, text: str) -> Iterator[Record]:
        """Yield each record of `text`."""
        start = 0
        while start < len(text):
            yield (record := self.parse_record(text, start))
            start = record.end

    def parse_record(self, text: str, start: int) -> Record:
        """Return the record that begins at offset `start`."""
        if self.separator != WHITESPACE:
            record = self._parse_fields(text, start, self._field_patterns)
            return self._split_stray_quotes(text, start, record)
        indented = start
        while text[indented] in " \t":
            indented += 1
        record = self._parse_fields(text, indented, self._field_patterns)
        if self.field_count and len(record.fields) < self.field_count:
            # Two adjacent spaces may enclose a missing value, as pandas writes one.
            exact = self._parse_fields(text, start, self._single_space_patterns)
            return exact if len(exact.fields) == self.field_count else record
        return record

    def _parse_fields(self, text: str, start: int, patterns: list[re.Pattern[str]]) -> Record:
        """Parse with doubled quotes as the escape, or with backslashes if only those fit."""
        line = text[start : text.index("\n", start)]
        if '"' not in line and self.separator != WHITESPACE:
            return Record(line.split(self.separator), start + len(line) + 1)
        record = _match_fields(text, start, patterns[0], '""')
        if record.has_literal_quote and '\\"' in text[start : record.end]:
            backslashed = _match_fields(text, start, patterns[1], '\\"')
            return record if backslashed.has_literal_quote else backslashed
        return record

    def _split_stray_quotes(self, text: str, start: int, record: Record) -> Record:
        """Return `record`, or only its first line if literal quotes merged complete rows in it."""
        if not (self.allows_unclosed_quotes and self.field_count):
            return record
        if not any(self.separator in field for field in record.fields):
            return record
        first, *others = text[start : record.end - 1].split("\n")
        counts = {line.count(self.separator) + 1 for line in [first, *others] if line.strip("\0")}
        if counts != {self.field_count}:
            return record
        fields = [self.parse_record(f"{x}\n", 0).fields[0] for x in first.split(self.separator)]
        return Record(fields, start + len(first) + 1, has_literal_quote=True)


def _match_fields(text: str, start: int, pattern: re.Pattern[str], escaped_quote: str) -> Record:
    """Return the record at offset `start`, from consecutive matches of the field `pattern`."""
    fields, has_literal_quote, has_unclosed_quote = [], False, False
    for match in pattern.finditer(text, start):
        quoted, unquoted, terminator = match.groups()
        fields.append(unquoted if quoted is None else quoted.replace(escaped_quote, '"'))
        if quoted is None and '"' in unquoted:
            has_literal_quote = True
            has_unclosed_quote |= unquoted.lstrip()[0] == '"' and unquoted.count('"') % 2 == 1
        if terminator.endswith("\n"):
            break
    return Record(fields, match.end(), has_literal_quote, has_unclosed_quote)


class _Candidate(NamedTuple):
    """How well a separator fits a text. Candidates are ranked by the first two fields."""

    name_count: int
    """The most `expected_names` in one possible header, or 1 if `column_count` is matched."""
    score: float
    """From 0 to 1: how consistent the field counts are, and how completely fields are split."""
    separator: str


def parse_separator(separator: object) -> str:
    """Return the character that the `separator` option names."""
    if isinstance(separator, str):
        character = _NAMED_SEPARATORS.get(separator.lower(), separator)
        is_ascii = len(character) == 1 and character.isascii()
        if is_ascii and not character.isalnum() and character not in '"\r\n\0':
            return character
    raise InputError(
        "separator (--separator) must be 'tab', 'space' or one ASCII punctuation character other "
        f"than a quote, not {separator!r}."
    )


def sample_records(text: str, separator: str) -> list[Record]:
    """Return the first records of `text`."""
    records = list(islice(RecordParser(separator).parse_records(text), SAMPLE_RECORD_COUNT))
    if separator != WHITESPACE:
        return records
    # Missing values shorten space-separated records, so try two field counts: the largest frequent
    # one and the first record's. Keep the one that more records match.
    counts = Counter(len(record.fields) for record in records)
    frequent = [count for count in counts if counts[count] / len(records) >= _MIN_FREQUENT_FRACTION]
    samples = {
        count: list(islice(RecordParser(separator, count).parse_records(text), SAMPLE_RECORD_COUNT))
        for count in (max(frequent, default=1), len(records[0].fields))
    }
    best = max(samples, key=lambda count: sum(len(x.fields) == count for x in samples[count]))
    return samples[best]


def detect_separator(text: str, expected_names: Sequence[str], column_count: int | None) -> str:
    """Return the separator of `text`. `column_count` is given if the user named the columns."""
    if column_count == 1:
        return NO_SEPARATOR
    candidates = [
        _score_separator(text, separator, expected_names, column_count)
        for separator in _SEPARATORS
        if separator in text
    ]
    # Text contains spaces, so they separate fields only if nothing else reveals the header.
    if not any(candidate.name_count for candidate in candidates):
        candidates.append(_score_separator(text, WHITESPACE, expected_names, column_count))
    best = max(candidates, key=lambda candidate: candidate[:2])
    if best.name_count:
        return best.separator
    lines = [record.fields for record in sample_records(text, NO_SEPARATOR)[:HEADER_SEARCH_ROWS]]
    is_one_column = not best.score or any(count_expected_names(lines, expected_names))
    return NO_SEPARATOR if is_one_column else best.separator


def _score_separator(
    text: str, separator: str, expected_names: Sequence[str], column_count: int | None
) -> _Candidate:
    """Rate `separator` by the records into which it splits the start of `text`."""
    records = sample_records(text, separator)
    rows = [x.fields for x in records if len(x.fields) > 1 or x.fields[0].strip("\0 \t")]
    counts = Counter(len(row) for row in rows if len(row) > 1)
    if not counts:
        return _Candidate(0, 0, separator)
    [(field_count, frequency)] = counts.most_common(1)
    # Titles above the table do not count against the separator.
    first = next(index for index, row in enumerate(rows) if len(row) == field_count)
    consistency = frequency / (len(rows) - first)
    fields = list(islice((x for row in rows[first:] for x in row), _MAX_SCORED_FIELDS))
    # Tab-separated fields often contain commas, so only a double space counts against a tab.
    unsplit = [x for x in fields if _UNSPLIT_FIELD.match(x) and (separator != "\t" or "  " in x)]
    score = consistency * frequency / len(rows) * (1 - len(unsplit) / (len(fields) + 1))
    score *= 1 - sum(record.has_literal_quote for record in records) / (2 * len(records))
    if column_count is not None:
        return _Candidate(int(field_count == column_count and consistency > 0.5), score, separator)
    # R writes no name above the row names, which it quotes.
    has_row_names = field_count > 2 or (consistency == 1 and '\n"1"' + separator in text)
    min_header_width = field_count - 1 if has_row_names else 2
    is_plausible = 2 * counts.total() >= len(rows) - first and (
        separator != WHITESPACE or consistency > 0.5
    )
    headers = [row for row in rows[:HEADER_SEARCH_ROWS] if len(row) >= min_header_width]
    name_count = max(count_expected_names(headers, expected_names), default=0)
    return _Candidate(name_count * is_plausible, score, separator)
