import pytest

from tokenrig.loadtest.history import History


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ("--concurrency 1,,2", "1,8,32"),
        ("--concurrency 0", "--concurrency must be at least 1"),
        ("--concurrency 1000000000", "open files"),
        ("--requests 0", "--requests must be at least 1"),
        ("--requests 2 --duration 1s", "just one of"),
        ("--duration soon", "30s"),
        ("--timeout 0", "--timeout"),
        ("--warmup -1", "--warmup"),
        ("--temperature nan", "--temperature"),
        ("--prompt hi --input-tokens 9", "--prompt and --input-tokens"),
        ("--prompt \udcff", "UTF-8"),
        ("--prefix-tokens 1000", "--input-tokens 1004"),
        ("--extra {a}", "not valid JSON"),
        ("--extra [1]", "not a JSON object"),
        ('--extra {"stream":false}', "--no-stream"),
        ("--header nocolon", "Name: value"),
        ("--header Content-Length:1", "Content-Length"),
        ("--api-key-env NOT_SET_ANYWHERE", "NOT_SET_ANYWHERE is not set"),
        ("--endpoint completions", "The URL ends in"),
        ("--tokenizer ./missing", "no file or folder"),
        ("--json missing/result.json", "Cannot write"),
        ("--json .", "Cannot write"),
        ("--html missing/report.html", "Give --html"),
        ("--json - --html -", "same place"),
        ("--rate 5 --concurrency 2", "--concurrency and --rate"),
        ("--rate 0", "--rate must be at least"),
        ("--rate fast", "0.5,5,10"),
        ("--rate 5 --requests-per-user 2", "does not go with --rate"),
        ("--rate 5 --burstiness 2", "--arrival gamma"),
        ("--rate 5 --think-time 1s", "--turns"),
        ("--arrival constant", "needs --rate"),
        ("--ramp 1m --duration 1s", "at least as long"),
        ("--encoding cp1252", "needs --dataset or --trace"),
        ("--dataset missing.csv", "missing.csv"),
        ("--input-tokens 9-5", "backwards"),
        ("--think-time 1s-soon", "not a time"),
        ("--slo ttft_p95", "ttft_p95<500ms"),
        ("--dataset ~nobody-at-all/rows.csv", "~nobody-at-all"),
        ('--max-total-tokens 999 --extra {"max_tokens":null}', "a limit on each reply"),
        ("--processes 0", "--processes"),
        ("--ca-file ca.pem", "https://"),
    ],
)
def test_bad_options_are_explained_before_any_request(bench, serve, monkeypatch, options, named):
    monkeypatch.setattr(
        "tokenrig.loadtest.runner.preparation.raise_open_file_limit", lambda wanted: 1024
    )
    server = serve()
    ran = bench(f"{server.url}/v1/chat/completions", options, to=None)
    assert (ran.code, ran.out, server.requests) == (2, "", [])
    assert named in ran.err
    with History() as history:
        assert history.results() == []


def test_a_run_that_never_starts_leaves_result_files_as_they_were(bench, serve, tmp_path):
    (tmp_path / "old").write_text("earlier")
    assert [bench(serve(models=[]).url, to=name).code for name in ("old", "new")] == [2, 2]
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old": "earlier"}
