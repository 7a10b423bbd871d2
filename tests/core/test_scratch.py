from concurrent.futures import ThreadPoolExecutor

from tokenrig.core.scratch import scratch_in


def test_only_abandoned_scratch_folders_are_swept(tmp_path):
    for name in ("scratch-abandoned", "findings"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").touch()
    with scratch_in(tmp_path) as first, scratch_in(tmp_path) as second:
        assert set(tmp_path.iterdir()) == {first, second, tmp_path / "findings"}
        assert not list(first.iterdir())
        (first / "file").touch()
    assert list(tmp_path.iterdir()) == [tmp_path / "findings"]


def test_a_folder_is_not_swept_while_it_is_being_made(tmp_path):
    def use(number):
        with scratch_in(tmp_path / "new") as folder:
            (folder / "file").write_text(str(number))
            return int((folder / "file").read_text())

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(use, range(400))) == list(range(400))
