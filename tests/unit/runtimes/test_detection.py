from unittest.mock import Mock

from ebpfprof.capture.runtimes.detection import Runtimes
from ebpfprof.capture.sink import RecordSink
from ebpfprof.worker.job import Failure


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


def test_a_binary_that_cannot_be_searched_is_named_with_the_reason():
    context, interpreter = Mock(), Mock(fd=7, path="/usr/bin/python3")
    interpreter.name, context.tables.loading = "python3", set()
    notices = {}
    context.sink = RecordSink(lambda record: None)
    context.sink.notice = notices.__setitem__
    runtimes = Runtimes(context)
    assert not runtimes.knows([interpreter])
    context.worker.submit.call_args.args[2](Failure("it took too long"))
    assert runtimes.knows([interpreter])
    assert list(notices.values()) == [
        "python3 could not be searched for a language runtime: it took too long."
    ]
