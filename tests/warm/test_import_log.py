from ci_lib.model.import_log import ColdStart, HelperBegan, Imported, ImportLog, ProgramBegan, cold_summary


def read(*entries):
    log = ImportLog()
    for entry in entries:
        log.record(entry)
    return log


def test_an_import_counts_for_its_program_and_those_that_started_it():
    log = read(ProgramBegan(1, 0, "test_a.py"), ProgramBegan(2, 1, "python x.py"), Imported(2, 1, "torch"))
    assert log.programs == {
        "test_a.py": {"torch": None},
        "python x.py": {"torch": None},
        "test_a.py (children)": {},
    }
    assert log.cold_starts() == []


def test_a_cold_child_has_its_cold_parents_reason_or_else_came_from_a_shell():
    child = Imported(2, 1, "torch", seconds=1.5, is_cold=True)
    assert read(ProgramBegan(1, 0, "test_a.py", "a reason"), child).cold_starts() == [
        ColdStart("a reason", 1.5)
    ]
    assert "1 (1.5 s): started by a shell" in cold_summary(
        read(ProgramBegan(1, 0, "test_a.py"), child).cold_starts()
    )


def test_every_new_interpreter_is_counted_once():
    log = read(
        ProgramBegan(1, 0, "test_a.py"),
        Imported(2, 1, "", is_cold=True),
        HelperBegan(2, "a parent"),
        Imported(2, 1, "", seconds=2.0, is_cold=True),
        ProgramBegan(3, 1, "python -c", "it has -I"),
        ProgramBegan(4, 1, "python x.py"),
        Imported(4, 1, "torch", seconds=1.0, is_cold=True),
    )
    assert cold_summary(log.cold_starts()).splitlines() == [
        "1 process started cold, and spent 1.0 s of CPU time on imports:",
        "  1 (1.0 s): a program has replaced itself with it",
        "2 other new interpreters spent 2.0 s of CPU time on imports:",
        "  1 (2.0 s): a parent",
        "  1 (0.0 s): it has -I",
    ]
