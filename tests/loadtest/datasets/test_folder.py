import gzip

import pytest


@pytest.fixture
def folder(tmp_path):
    def write(contents):
        for name, content in contents.items():
            path = tmp_path / name
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path

    return write


def test_data_files_are_read_in_the_order_of_their_names(files, folder):
    contents = {
        "part-10.jsonl": '"c"\n""\n',
        "part-2.jsonl.gz": gzip.compress(b'"b"\n'),
        "part-1.csv": "prompt\na\n",
        "part-3.jsonl": "",
        "z/more.json": '["d"]',
        "old.jsonl.bak": '"no"',
    }
    beside = dict.fromkeys(["README.txt", "_SUCCESS", "dataset_info.json", ".git/a.json"], "no")
    assert files.prompts(None, folder(contents | beside)) == ["a", "b", "c", "d"]
    assert files.noted("were not read: 'old.jsonl.bak'.")
    assert files.noted("skipped (part-10.jsonl, line 2)")


def test_a_later_file_may_settle_the_order_of_day_and_month(files, folder):
    path = folder({"1.csv": "time\n12/01/2024 9:00:00\n", "2.csv": "time\n13/01/2024 9:00:00\n"})
    start, end = files.times(None, path)
    assert end - start == 24 * 3600


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ({"a.jsonl": '"a"', "b.jsonl": '"b"\n{'}, "/b.jsonl, line 2: the row is not valid JSON"),
        ({"a.jsonl": '"a"', "todo.txt": "b"}, "'todo.txt' may be notes or prompts"),
        ({"a.xlsx": "a"}, "the folder has no .json, "),
    ],
)
def test_a_fault_names_its_file(files, folder, contents, cause):
    assert cause in files.refusal(None, folder(contents))


def test_no_data_file_is_passed_over_in_silence(files, folder):
    read = ["_part1.jsonl", "license/a.jsonl", "license.jsonl", "notice-letters.jsonl", "~a.jsonl"]
    passed_over = [".cache/a.jsonl", ".old.jsonl", "README.txt", "state.json", "~$a.csv"]
    path = folder({name: f'"{name}"' for name in (*read, *passed_over)})
    assert sorted(files.prompts(None, path)) == sorted(read)
    assert files.noted("over: '.cache/', '.old.jsonl', 'README.txt', 'state.json', '~$a.csv'.")
