from lockstep.engine import identity


def test_the_build_id_changes_with_the_compiled_kernels(monkeypatch):
    before = identity.build_id()
    monkeypatch.setattr(identity, "SOURCE_DIGEST", "0" * 16)
    assert identity.build_id.__wrapped__() != before
