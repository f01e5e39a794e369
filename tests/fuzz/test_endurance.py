import pytest

from tests.fuzz.endurance import endure


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_calls_from_many_threads_and_forks_stay_right_and_leave_nothing_behind(db):
    memory = endure(8000, db)
    assert memory[-1] - memory[1] < 16 << 20  # The outputs of all those calls take 150 MB.
