from unittest.mock import Mock

from ebpfprof.capture.runtimes.detection import Runtimes


def test_a_command_waits_for_the_search_of_a_binary_whose_table_is_already_loaded():
    context, interpreter = Mock(), Mock(fd=7, path="/usr/bin/python3")
    context.tables.loading = set()
    runtimes = Runtimes(context)
    runtimes.image_changed(Mock(space=Mock(binaries=[]), expected=[interpreter]))
    runtimes.poll()
    assert not runtimes.settled
    _, files, on_reply = context.worker.submit.call_args.args
    assert files == [7]
    on_reply({})
    assert runtimes.settled
