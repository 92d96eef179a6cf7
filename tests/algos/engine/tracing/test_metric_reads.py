"""Uses of metrics on the host: a fixed name is found, and all else counts as reading all."""

import pytest

from trainalgo.algos.engine.tracing.metric_reads import ReadsAll, bodies, keys_read


def keys_in(statement):
    exec(f"def function(self, row):\n    {statement}", names := {})
    code = names["function"].__code__
    return keys_read(list(bodies(code)), [(code, "row")])


@pytest.mark.parametrize(
    ("statement", "keys"),
    [
        ("self.train_epoch(); self.evaluate(name(1), batches=2)", ""),
        ("print(1, self.evaluate('test')); print(row, 2); self.log.info(f'{row}')", ""),
        ("row['a'] = 1; row.update(b=2)", ""),
        ("x = self.train_step(make(rows)['a'])['b']", "b"),
        ("m = self.train_steps(5); other = m; use(other['a'], m.get('b', 0))", "ab"),
        ("return 'a' in row, lambda: row['b']", "ab"),
        (
            "use(self.history['a'].min(), self.history.iloc[-1]['b'], self.history_rows[0]['c'])",
            "abc",
        ),
    ],
)
def test_fixed_names_are_found(statement, keys):
    assert keys_in(statement) == {*keys}


@pytest.mark.parametrize(
    "statement",
    [
        "return sum(row.values())",
        "use(row[name])",
        "use(row, 1)",
        "use(info, row)",
        "use(first(), self.info, row)",
        "print(use(row))",
        "self.kept = self.evaluate()",
        "train = self.train_epoch; use(train())",
        "use(getattr(self, 'evaluate')())",
        "use(**self.train_epoch())",
        "m = self.evaluate(); use([m[name] for name in 'ab'])",
        "use(self.history.iloc[-1].sum())",
        "yield self.train_epoch()",
    ],
)
def test_any_other_use_may_read_all(statement):
    with pytest.raises(ReadsAll):
        keys_in(statement)
