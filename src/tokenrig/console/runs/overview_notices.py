"""What a run's page warns of, in the words of the form in which its test was made."""

import msgspec

from tokenrig.console.queue.visible_runs import Entry
from tokenrig.console.saved_tests.document import Test
from tokenrig.console.saved_tests.field_labels import reworded
from tokenrig.loadtest.result import Result

_SAME_MESSAGES = (
    "Every request had the same messages, which a server may answer from its cache. "
    "Random words or a dataset make prompts that differ."
)


def with_the_forms_words(entry: Entry) -> Result:
    """A run from the command line keeps its flags."""
    result = entry.result
    if entry.job is None:
        return result
    warnings = list(map(reworded, result.warnings))
    # To the tester they are a dataset of one row.
    if msgspec.json.decode(entry.job.document, type=Test).messages:
        warnings = [_SAME_MESSAGES if "rows were not enough" in w else w for w in warnings]
    error = result.error and reworded(result.error)
    if search := result.search:
        search = msgspec.structs.replace(search, summary=reworded(search.summary))
        result = msgspec.structs.replace(result, capacity=search)
    return msgspec.structs.replace(result, warnings=warnings, error=error)
