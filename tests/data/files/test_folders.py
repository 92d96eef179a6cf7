from trainalgo.data.files import folders


def test_the_walk_follows_links_but_not_in_a_loop(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/1").touch()
    (tmp_path / "a/.hidden").touch()
    (tmp_path / "a/up").symlink_to(tmp_path)
    (tmp_path / "b").symlink_to(tmp_path / "a")
    assert list(folders.walk(tmp_path, hidden := [])) == ["a/1", "b/1"]
    assert hidden == ["a/.hidden", "b/.hidden"]
    assert list(folders.walk(tmp_path, once=True)) == ["a/1"]
