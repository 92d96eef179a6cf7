"""Runs whose logdir is a URL. A folder behind file:// plays the store."""

import json
import os
import pickle
import shutil
import signal
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem
from support import Regression, assert_same, assert_same_run, curves, make

from trainalgo.algos import (
    Checkpoints,
    ConfigError,
    RunDirectoryError,
    RunPaused,
    list_runs,
    load_run,
    sweep,
)
from trainalgo.algos.engine import hosts
from trainalgo.algos.engine.storage import locations, object_store
from trainalgo.algos.engine.storage.run_directory import write_json
from trainalgo.scripts import cli

OFTEN = Checkpoints(every_steps=3, keep=2)


@pytest.fixture(autouse=True)
def move_to(tmp_path, monkeypatch):
    """Goes on as a new process would, on the machine of this name."""

    def move(machine):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / machine))
        monkeypatch.setattr(locations, "_mirrors", {})

    monkeypatch.setattr(object_store, "RETRY_SECONDS", (0, 0))
    move("first")
    return move


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store" / "run"


@pytest.fixture
def url(store):
    return f"file://{store}"


@pytest.fixture
def before(monkeypatch):
    """Calls `hook(remote path)` before each use of one of the driver's methods."""

    def install(method, hook):
        def spy(self, *paths, **options):
            hook(paths[method == "put_file"].replace(".partial-", ""))
            return real(self, *paths, **options)

        real = getattr(LocalFileSystem, method)
        monkeypatch.setattr(LocalFileSystem, method, spy)

    return install


def train(logdir, epochs=3, **options):
    algo = make(logdir=logdir, epochs=epochs, **{"checkpoints": OFTEN} | options)
    algo.run()
    return algo


def numbers(store):
    return sorted(int(path.parent.name) for path in store.glob("checkpoints/*/manifest.json"))


def contents(store):
    return {path: path.read_bytes() for path in store.rglob("*") if path.is_file()}


def losses(folder):
    return {tag: points for tag, points in curves(folder).items() if tag.endswith(("loss", "mae"))}


def test_a_run_moves_between_machines_and_back(url, store, tmp_path, move_to, at_steps):
    whole = train(tmp_path / "whole", 5)
    for machine, step in (("first", 5), ("second", 14)):
        move_to(machine)
        at_steps[step] = signal.SIGTERM
        with pytest.raises(RunPaused):
            train(url, 5)
        assert load_run(store).step == step
    move_to("first")
    at_steps[13] = signal.SIGTERM  # it would strike if the stale mirror were resumed
    algo = train(url, 5)
    assert_same_run(algo, whole)
    assert losses(store) == losses(tmp_path / "whole") != {}
    assert numbers(store) == numbers(Path(algo.logdir)) and len(numbers(store)) <= 3


def test_a_deleted_run_stays_deleted(url, store):
    train(url)
    shutil.rmtree(store)
    assert train(url, 1, learning_rate=0.5).step == load_run(store).step == 4
    assert len(list(store.glob("events*"))) == 1


def test_a_checkpoint_that_was_deleted_at_the_url_is_not_resumed(url, store):
    train(url, checkpoints=Checkpoints(every_steps=3, keep=9))
    for number in numbers(store)[1:]:
        shutil.rmtree(store / "checkpoints" / f"{number:06}")
    assert train(url, 1).step == 4


def test_the_manifest_goes_last_and_old_checkpoints_only_after_it(url, store, before):
    def on_upload(path):
        if path.endswith("manifest.json"):
            assert len(list(Path(path).parent.iterdir())) == 3

    before("put_file", on_upload)
    before("rm_file", lambda path: left.append(numbers(store)[-1] - int(Path(path).parent.name)))
    left = []
    train(url, checkpoints=Checkpoints(every_steps=3, keep=1))
    assert left and min(left) > 0 and len(list(store.glob("checkpoints/*"))) == 1


def test_a_passing_failure_costs_a_warning(url, store, before):
    def fail_once(path):
        if path.endswith("arrays.npz") and failures:
            raise failures.pop()

    failures = [ConnectionResetError("reset by peer at https://store/a?Signature=secret")]
    before("put_file", fail_once)
    with pytest.warns(RuntimeWarning, match=r"reset by peer at https://store/a\). Trying again"):
        train(url)
    assert load_run(store).step == 12


@pytest.mark.filterwarnings("ignore:Cannot write")
@pytest.mark.parametrize("machine", ["first", "second"])
def test_a_lasting_failure_loses_nothing(machine, url, store, before, move_to, at_steps, capsys):
    def fail(path):
        if is_down and path.endswith("manifest.json"):
            raise TimeoutError("no route")

    is_down, only_last = False, Checkpoints(keep=1)
    before("put_file", fail)
    train(url, 1, checkpoints=only_last)
    is_down, at_steps[7] = True, signal.SIGTERM
    with pytest.raises(RunDirectoryError, match=r"Cannot write to file://.*no route"):
        train(url, checkpoints=only_last)
    assert "Saved" not in "".join(capsys.readouterr())
    assert (store / "checkpoints/000002/arrays.npz").exists() and load_run(url).step == 4
    is_down = False
    move_to(machine)
    assert_same_run(train(url, checkpoints=only_last), train(None))
    step = 7 if machine == "first" else 4
    assert f"Resuming {url} from step {step}." in "".join(capsys.readouterr())
    assert len(list(store.glob("checkpoints/*"))) == 1


def test_a_run_that_was_taken_over_stops_writing(url, store):
    def take_over(algo, row):
        (store / ".writer").write_text("another")
        seen.update(contents(store))

    seen = {}
    algo = make(logdir=url, callbacks=[take_over])
    for call in (algo.run, lambda: write_json(algo.logdir / "summary.json", {})):
        with pytest.raises(RunDirectoryError, match="Another run has taken over"):
            call()
    assert contents(store) == seen


def test_a_run_that_saves_while_another_starts_keeps_its_url(url, store, move_to, before):
    def save_meanwhile(path):
        if path.endswith("arrays.npz"):
            shutil.copytree(Path(path).parent, store / "checkpoints" / "000099")

    train(url, 1)
    token = (store / ".writer").read_text()
    move_to("second")
    before("get_file", save_meanwhile)
    with pytest.raises(RunDirectoryError, match="Another run is using"):
        train(url)
    assert (store / ".writer").read_text() == token


@pytest.mark.filterwarnings("ignore:.*was deleted during the run")
def test_a_cache_that_is_cleared_during_a_run_does_not_clear_the_url(url, store, tmp_path):
    train(url, 1)
    kept, clear = numbers(store), lambda algo, row: shutil.rmtree(tmp_path / "first")
    with pytest.raises(RunDirectoryError, match=r"was deleted during the run|No such file"):
        train(url, 2, callbacks=[clear], checkpoints=Checkpoints(on_change="continue"))
    assert numbers(store) == kept


@pytest.mark.filterwarnings("ignore:.*holds a different run")
def test_a_different_run_changes_nothing_and_finds_its_sibling(url, store, move_to):
    train(url, 1)
    first, new = contents(store), Checkpoints(on_change="new")
    with pytest.raises(RunDirectoryError, match=f"{url} holds a different run"):
        train(url, learning_rate=0.5)
    for machine, rate, suffix in (("a", 0.5, "-2"), ("b", 0.25, "-3"), ("c", 0.5, "-2")):
        move_to(machine)
        assert str(train(url, 1, learning_rate=rate, checkpoints=new).logdir) == url + suffix
    assert contents(store) == first
    table = list_runs(f"file://{store.parent}")
    assert table.equals(list_runs(store.parent)) and list(table["run"]) == ["run", "run-2", "run-3"]


@pytest.mark.filterwarnings("ignore:Cannot write")
@pytest.mark.parametrize("is_cut_short", [False, True])
def test_a_restart_moves_the_run_aside_at_the_url(is_cut_short, url, store, move_to, before):
    def fail(path):
        if is_cut_short:
            raise TimeoutError("no route")

    earlier, afresh = train(url, 1), {"learning_rate": 0.5, "checkpoints": Checkpoints(restart="b")}
    before("rm_file", fail)
    move_to("second")
    if is_cut_short:
        with pytest.raises(RunDirectoryError, match="no route"):
            train(url, 2, **afresh)
        is_cut_short = False
        move_to("third")
    algo = train(url, 2, **afresh)
    assert_same(load_run(store).params, algo.params)
    assert_same(load_run(store / "earlier-1").params, earlier.params)
    assert numbers(store) == [1] and len(list(store.glob("events*"))) == 1


def test_a_users_files_at_the_url_are_left_alone(url, store):
    (store / "checkpoints" / "000007").mkdir(parents=True)
    (store / "checkpoints" / "000007" / "model.pt").write_text("mine")
    mine = contents(store)
    with pytest.raises(RunDirectoryError, match="which no run wrote"):
        train(url)
    assert contents(store) == mine


class Drawing(Regression):
    def run(self):
        self.pictures = self.logdir / "pictures"
        for epoch in self.epoch_loop():
            self.train_epoch()
            self.pictures.mkdir(exist_ok=True)
            (self.pictures / f"{epoch}.txt").write_text(str(self.step))
        return self.params, self.state


@pytest.mark.filterwarnings("error")
def test_files_written_under_logdir_follow(url, store, move_to):
    train(url, 1, kind=Drawing)
    move_to("second")
    algo = train(url, 2, kind=Drawing)
    assert sorted(path.read_text() for path in store.glob("pictures/*")) == ["4", "8"]
    (algo.logdir / "late.txt").write_text("after")
    algo.logdir.upload()
    assert (store / "late.txt").read_text() == "after"
    assert f"{algo.logdir}" == url and os.path.isdir(algo.logdir)


def test_logging_before_run_keeps_the_earlier_curves(url, store, tmp_path, move_to):
    for logdir in (url, tmp_path / "local"):
        for epochs in (1, 2):
            move_to(f"machine-{epochs}")
            algo = make(logdir=logdir, epochs=epochs)
            algo.writer.add_scalar("own/loss", epochs, epochs)
            algo.run()
    assert losses(store) == losses(tmp_path / "local") and len(losses(store)["own/loss"]) == 2


def test_reading_downloads_one_checkpoint_and_no_events(url, store, move_to, before):
    algo, got = train(url), []
    move_to("second")
    before("get_file", got.append)
    run = pickle.loads(pickle.dumps(load_run(url)))
    assert_same(run.params, algo.params)
    assert str(run.logdir) == url
    assert sorted({Path(path).name for path in got}) == [
        *("arrays.npz", "history.jsonl", "manifest.json", "state.json")
    ]
    assert sum(path.endswith("arrays.npz") for path in got) == 1
    fresh = make(logdir=url, epochs=3, checkpoints=OFTEN)
    assert fresh.evaluate("validation") == algo.evaluate("validation")


def test_a_sweep_resumes_on_another_machine(move_to, at_steps):
    def build(logdir, seed):
        return make(logdir=logdir and str(logdir), seed=seed)

    url, at_steps[6] = "memory://bucket/sweep", signal.SIGTERM
    with pytest.raises(RunPaused):
        sweep(build, url, seeds=2)
    move_to("second")
    table, plain = sweep(build, url, seeds=2), sweep(build, seeds=2)
    for folder, algo in zip(table["runs"][0], plain["runs"][0], strict=True):
        assert_same(load_run(folder).params, algo.params)
    system = fsspec.filesystem("memory")
    assert len(json.loads(system.cat_file(f"{url}/sweep.json"))["members"]) == 2
    system.rm(url, recursive=True)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ("memory://me:secret@bucket/run", "holds a password"),
        ("memory://bucket/run?key=secret", "holds a password or a query"),
        ("memory://", "names no folder"),
        ("memory://bucket/../run", "names no folder"),
        ("nothing://bucket/run", "knows no nothing:// URLs"),
    ],
)
def test_a_url_that_cannot_work_is_refused_at_once(bad, message):
    with pytest.raises(ConfigError, match=message) as caught:
        make(logdir=bad)
    assert "secret" not in str(caught.value)


def test_a_missing_driver_is_named(monkeypatch):
    def missing(protocol):
        raise ImportError(protocol)

    monkeypatch.setattr(fsspec, "get_filesystem_class", missing)
    with pytest.raises(ConfigError, match="pip install s3fs"):
        make(logdir="s3://bucket/run")


def test_several_hosts_are_refused(url, monkeypatch):
    algo = make(logdir=url)
    monkeypatch.setattr(hosts, "several", lambda: True)
    with pytest.raises(ConfigError, match="Several hosts cannot use a URL"):
        algo.run()


@pytest.mark.slow
def test_the_commands_take_urls(url, store, tmp_path, move_to, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rows = (f"{i % 7},{i % 11},{i / 9},{'ab'[i % 7 > 3]}" for i in range(200))
    Path("t.csv").write_text("\n".join(["u,v,w,y", *rows]))
    data = "--data t.csv --target y --epochs 1"
    stages = "--labels 40 --finetune-steps 4 --finetune-rates 0.01"
    commands = [
        f"train-supervised {data} --logdir {url}",
        f"train-supervised --steps 0 --logdir {url}",
        f"train-supervised --config {url} --logdir {url}-same",
        f"train-supervised --config {url}/config.json --warm-start {url} --logdir {url}-warm",
        f"predict --run {url} --data t.csv --out out.csv",
        f"runs {url}",
        f"export --run {url} --out model.jax",
        f"sweep train-supervised {data} --seeds 2 --logdir {url}-sweep",
        f"train-pretext {data} {stages} --logdir {url}-compared",
        f"train-pretext {data} {stages} --logdir {url}-compared",
        f"predict --run {url}-compared --data t.csv --out compared.csv",
        f"train-pretext --data t.csv --target y {stages} --from-run {url}-compared "
        f"--logdir {url}-reused",
    ]
    texts = (f"{'late train' if i % 2 else 'the bus'} number {i},{'ab'[i % 2]}" for i in range(80))
    Path("s.csv").write_text("\n".join(["body,y", *texts]))
    tiny = "--model-args width=8 depth=1 --model fnet --pretrain-steps 2 --steps 2"
    commands += [f"train-sequence --data s.csv --target y {tiny} --logdir {url}-text"] * 2
    for number, command in enumerate(commands):
        move_to(f"machine-{number}")
        cli.main(command.split())
    assert "machine-" not in "".join(capsys.readouterr())
    assert load_run(f"{url}-text/pretraining").step == 2
    assert_same(load_run(f"{store}-same").params, load_run(store).params)
    assert {"config", "summary", "preprocessing", "trained_rows"} == {
        path.stem for path in store.glob("*.json")
    }
    assert json.loads(Path(f"{store}-warm/config.json").read_text())["warm_start"] == url
    assert len(list(Path(f"{store}-sweep").glob("*/summary.json"))) == 2
    assert (
        load_run(f"{store}-reused").pretext_run().step
        == load_run(f"{url}-compared").pretext_run().step
    )


def test_a_file_url_spells_a_space_as_path_does(tmp_path):
    make(logdir=(tmp_path / "my run").as_uri()).run()
    assert load_run(tmp_path / "my run").step == 8
