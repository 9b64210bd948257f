"""A queued connection is the same kind of promise as a queued tensor, and needs no torch."""

import pytest

SUITE = """
    import multiprocessing, multiprocessing.util, os, time

    def start():
        queue, exiting = multiprocessing.Queue(), multiprocessing.Event()
        child = multiprocessing.Process(target=send, args=(queue, exiting))
        child.start()
        exiting.wait()
        return queue, child

    def send(queue, exiting):
        queue.put(multiprocessing.Pipe()[0])
        multiprocessing.util.Finalize(None, exiting.set, exitpriority=2)

    def test_joined_and_never_fetched():
        queue, child = start()
        child.join()

    def test_fetched_late():
        queue, child = start()
        for _ in range(6): child.join(0.2)
        queue.get().close()
        child.join()

    def test_forgotten():
        queue, child = start()
        time.sleep(1.5)
        child.join()
"""


@pytest.mark.slow
def test_a_child_is_held_until_it_is_joined_and_a_long_hold_in_vain_is_reported(project):
    project.write("test_a.py", SUITE.replace("child.join()", "child.join(9); assert child.exitcode == 0"))
    ran = project.call("test", "test_a.py")
    assert ran.code == 0
    assert "a child of test_a.py::test_forgotten was kept alive" in ran.output
    assert "a child of test_a.py::test_fetched_late" not in ran.output
