from datetime import datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenrig.loadtest.rows import Row, Turn


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("timestamp", "10", "11.5"),
        ("Time (ms)", "10", "1510"),
        ("time", "0,0", "1,500"),
        ("ts", "1700000000000", "1700000001500"),
        ("timestamp", "1700000000", "1700000001.5"),
        ("timestamp", "1700000000000000000", "1700000001500000000"),
        ("timestamp", "2024-01-31T23:59:59Z", "2024-02-01T01:00:00.5+01:00"),
        ("timestamp", "2024/1/31 9:00:00 UTC", "2024/1/31 9:00:01.5 UTC"),
        ("time", "9:59:59", "10:00:00.500"),
        ("time", "11:59:59 AM", "12:00:00.5 p.m."),
        ("time", "2024-01-31 11:59:59 AM", "2024-01-31 12:00:00.5 PM"),
        ("time", "31 Jan 2024 23:59:59", "1 February 2024, 00:00:00.5"),
        ("time", "31.01.2024 23:59:59", "01.02.2024 00:00:00,5"),
        ("time", "01.02.2024 23:59:59", "02.02.2024 00:00:00,5"),
        ("time", "1/2/2024 10:00:00", "1/2/2024 10:00:01.5"),
        ("time", "24-01-13 23:59:59", "24-01-14 00:00:00.5"),
        ("time", "20240131235959", "20240201000000500"),
        ("time", "202401312359", "20240131235901.5"),
        ("time", "20240131_235959", "20240201_000000.5"),
        ("time", "31/Jan/2024:23:59:59 +0000", "01/Feb/2024:01:00:00.5 +0100"),
        ("time", "Wed, 31 Jan 2024 23:59:59 GMT", "Thu Feb 01 2024 01:00:00.5 GMT+0100 (CET)"),
        ("time", "Wed Jan 31 23:59:59 PST 2024", "Thu Feb  1 00:00:00.5 PST 2024"),
        ("time", "2024年1月31日 23:59:59", "2024年2月1日 0:00:00.5"),
        ("time", "0 days 23:59:59", "1 days 00:00:00.500000"),
        ("time", "1,114", "2,6140"),
        ("time", "2024-01-31 14.05.59", "2024-01-31 14.06.00,5"),
        ("time", "2024-01-31T14-05-59Z", "2024-01-31T14-06-00-500Z"),
        ("time", "2024-01-31T14-05-59-05-00", "2024-01-31T20-06-00.5+0100"),
        ("time", "2024-01-31-14-05-59", "2024-01-31-14.06.00.500000"),
        ("time", "2024_01_31_14_05_59", "2024_01_31_14_06_00_500"),
        ("time", "20240131-14-05-59", "20240131-14-06-00.5"),
        ("time", "31.1.2024 14.05", "31.1.2024 14.05.01.5"),
        ("time", "31-JAN-24 11.59.59.000000 AM", "31-JAN-24 12.00.00.500000 PM"),
    ],
)
def test_times_are_read_as_seconds(files, name, first, second):
    start, end = files.times(f"{name};prompt\n{first};a\n{second};b\n")
    assert end - start == pytest.approx(1.5)


@pytest.mark.parametrize(
    "rows",
    [
        "2024-01-31,23:59:59\n2024-02-01,00:00:01",
        "2024-01-31 00:00:00,23:59:59\n2024-02-01 00:00:00,00:00:01",
        "1/31/2024,11:59:59 PM\n2/1/2024,12:00:01 AM",
        "45322,23:59:59\n45323,00:00:01",
        "2024-01-31,23.59.59\n2024-02-01,00.00.01",
        "01/31/2024,23-59-59\n02/01/2024,00-00-01",
        "45322,0.999988426\n45323,0.000011574",
    ],
)
def test_a_date_column_completes_a_time_of_day(files, rows):
    start, end = files.times(f"date,time\n{rows}\n")
    assert end - start == 2


@given(
    st.datetimes(datetime(2020, 1, 1), datetime(2030, 1, 1)),
    st.sampled_from(["%d/%m/%Y", "%m/%d/%Y", "%d-%m-%y", "%d.%m.%Y", "%b %d, %Y", "%d-%b-%y"]),
    st.sampled_from(
        ["%H:%M:%S.%f", "%I:%M:%S.%f %p", "%H:%M:%S,%f UTC", "%H.%M.%S.%f", "%H-%M-%S-%f"]
    ),
)
def test_any_row_may_settle_the_order_of_day_and_month(files, start, day, time):
    gaps = [timedelta(days=2, minutes=101, seconds=1.25) * number for number in range(9)]
    times = files.times([{"time": (start + gap).strftime(f"{day} {time}")} for gap in gaps])
    assert [at - times[0] for at in times] == pytest.approx([gap.total_seconds() for gap in gaps])


def test_bare_times_leave_the_prompts_to_the_run(files):
    rows = files.rows("0\n0.5\n", "a.txt", timed=True)
    assert rows == [Row((Turn(),), at_s=0), Row((Turn(),), at_s=0.5)]


def test_mooncake_counts_milliseconds_and_shares_blocks(files):
    record = {"timestamp": 2500, "input_length": 700, "output_length": 4, "hash_ids": [0, 9]}
    assert files.rows([record], timed=True) == [Row((Turn([], 4, 700, (0, 9)),), at_s=2.5)]
    assert files.noted("read as milliseconds")


def test_bailian_counts_seconds_and_blocks_of_16_tokens(files):
    record = {"chat_id": 1, "parent_chat_id": -1, "timestamp": 61.1, "type": "text", "turn": 1}
    record |= {"input_length": 40, "output_length": 8, "hash_ids": [0, 1, 2]}
    assert files.rows([record], timed=True) == [Row((Turn([], 8, 40, (0, 1, 2), 16),), at_s=61.1)]
    assert files.notes == []


@pytest.mark.parametrize("size", [16, 48, 64, 256, 512])
def test_the_longest_row_shows_the_size_of_a_block(files, size):
    lengths = [size + 1, 200 * size + 3]
    records = [{"input_length": n, "hash_ids": list(range(-(-n // size)))} for n in lengths]
    assert [row.turns[0].block_tokens for row in files.rows(records)] == [size, size]


def test_a_stated_size_of_a_block_is_used_and_must_fit(files):
    record = {"input_length": 4000, "hash_ids": [1, 2, 3, 4]}
    assert files.rows([record | {"block_size": 1024}])[0].turns[0].block_tokens == 1024
    assert "has 4 ids, more than" in files.refusal([record | {"block_size": 4096}])


def test_azure_has_seven_decimals(files):
    content = (
        "TIMESTAMP,ContextTokens,GeneratedTokens\n"
        "2023-03-01 10:00:00.1000000,300,20\n2023-03-01 10:00:00.3500000,50,7\n"
    )
    first, second = files.rows(content, "a.csv", timed=True)
    assert second.at_s - first.at_s == pytest.approx(0.25, abs=1e-5)
    assert second.turns == (Turn([], 7, 50),)


def test_burstgpt_failures_still_arrive(files):
    content = "Timestamp,Model,Request tokens,Response tokens,Total tokens\n8,m,0,0,0\n"
    assert files.rows(content, "a.csv", timed=True) == [Row((Turn([], 1, 1),), at_s=8)]
    assert files.noted("'Response tokens' of 0 was raised to 1")


def test_a_spreadsheets_count_of_days_is_read_as_dates(files):
    start, end = files.times("timestamp\n45322.58691\n45323.08691\n")
    assert end - start == 12 * 3600
    assert files.noted("count of days")


@pytest.mark.parametrize(
    ("name", "last", "gap_s"),
    [
        ("timestamp_days", 45332.5, 864_000),
        ("Date", 45332.5, 864_000),
        ("timestamp_s", 45323.5, 1),
        ("timestamp", 46322.5, 1000),
    ],
)
def test_a_name_or_the_span_tells_days_from_seconds(files, name, last, gap_s):
    start, end = files.times(f"{name}\n45322.5\n{last}\n")
    assert end - start == gap_s


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("time;prompt\n1.234;a\n", "Write 1234 or 1.2340"),
        ('time,prompt\n"1,234",a\n', "thousands or decimals"),
        ("time\n01/02/2024 10:00:00\n01/03/2024 10:00:00\n", "whether the day or the month"),
        ("time\n13/01/2024 10:00:00\n01/14/2024 10:00:00\n", "line 3: "),
        ("time\n1/31/2024 14:05\n1/31/2024 14:05\n", "without seconds"),
        ("time\nJan 31 14:05:09\n", "not a whole time"),
        ("time\n9 Mar 2024 1:00:00 EST\n11 Mar 2024 1:00:00 EDT\n", "hold dates in EST"),
        ("time\n45322.58691\n45330.1\n", "timestamp_s or timestamp_days"),
        ("time\n0.58691\n0.58703\n", "timestamp_s or timestamp_days"),
        ("timestamp,hash_ids\n0,[1]\n0.5,[1]\n", "timestamp_ms or timestamp_s"),
        ("time\n45322\n45322\n45323\n", "timestamp_s or timestamp_days"),
        ("time\n45005.5\n45006.25\n", "timestamp_s or timestamp_days"),
        ("date\n45322\n45322\n45323\n", "without seconds"),
        ("timestamp,input_length\n0,9\n0,9\n3052,9\n", "timestamp_s or timestamp_ms"),
        ("time\n2024-01-31 14.05\n2024-01-31 14.05\n", "without seconds"),
        ("time\n14.05.09\n14.05.10\n", "a date or a time of day"),
        ("start_time,time\n0,0.8\n600,1.2\n", "'time' and 'start_time' disagree"),
        ("date,time\n2024-01-31,0.8\n2024-02-01,1.2\n", "disagree"),
        ("date,time_ms\n2024-01-31,812\n2024-01-31,640\n", "disagree"),
        ("created_at,time\n2024-01-31,9:00:00\n2024-02-01,9:00:01\n", "disagree"),
        ("offset,created_at\n7,2024-01-31T09:00:00\n8,2024-01-31T09:10:00\n", "disagree"),
        ("time\n17:03.9\n", "like 2024-01-31"),
        ("time\n20241331140509\n", "like 2024-01-31"),
        ("time\n1.7E+12\n", "all digits"),
        ("time\n5\n1700000000\n", "line 3: 'time' is '1700000000' (dates)"),
        ("time\n2024-01-01T10:00Z\n2024-01-01T10:00\n", "no time zone"),
        ("time\n23:59:59\n00:00:01\n", "midnight"),
        ("time,prompt\n1,a\n,b\n", "line 3: 'time' is empty"),
        ("prompt\na\n", "the row has no time (found 'prompt')"),
    ],
)
def test_a_time_in_doubt_is_refused(files, content, cause):
    assert cause in files.refusal(content, "a.csv", timed=True)


@pytest.mark.parametrize(
    "text",
    [
        *("2024-01-31T14-05", "2024-01-31 14-05-09-05", "2024-01-31 14:05.09", "2024-01-31 14.5"),
        *("2024-01-31 14:05:09-1234", "2024-01-31 14:05:09-123", "2024-01-31 14.05-09"),
        *("31 Jan 2024 14-05", "2024-01-31 14 05 09", "2024-01-31 14:05 09", "240131140509"),
        *("14-05-09 2024-01-31", "2024-01-31 25.05.09", "2024-01-31 14.05.61"),
    ],
)
def test_no_part_of_a_clock_is_taken_for_something_else(files, text):
    assert "not a whole time" in files.refusal([{"time": text}], timed=True)


@pytest.mark.parametrize(
    ("header", "first", "second", "gap_s"),
    [
        ("created_at,time", "2024-01-31 14:05:09,0.8", "2024-01-31 14:15:09,1.2", 600),
        ("start_time,time", "1706709909,0:00:01", "1706710509,0:00:02", 600),
        ("date,time_ms", "31/01/2024 14:05:09,812", "31/01/2024 14:15:09,640", 600),
        ("created_at,time", "2024-01-31 14:05:09,0.25", "2024-01-31 14:05:10,1.75", 1.5),
        ("start_time,offset", "2024-01-31 14:05:09,0", "2024-01-31 14:05:09,7", 7),
        ("created_at,timestamp", "2023-01-31 14:05:09,0", "2024-01-31 14:05:09,7", 7),
        ("date,time", "2024-01-31,2024-01-31 23:59:59", "2024-02-01,2024-02-01 00:00:01", 2),
    ],
)
def test_arrivals_are_told_from_other_times(files, header, first, second, gap_s):
    start, end = files.times(f"{header}\n{first}\n{second}\n")
    assert end - start == gap_s


@pytest.mark.parametrize(
    ("column", "times"),
    [
        ("Request tokens", [45005.5, 45006.25]),
        ("Request tokens", [45005, 45005, 45006]),
        ("Request tokens", [0.12345, 0.23456]),
        ("input_length", [0, 0, 1, 30, 60]),
        ("input_length", [0.25, 300.5]),
        ("input_length", range(0, 7200, 5)),
    ],
)
def test_ordinary_seconds_stay_seconds(files, column, times):
    content = f"Timestamp,{column}\n" + "".join(f"{at},9\n" for at in times)
    assert files.times(content) == list(times)
