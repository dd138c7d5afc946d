import itertools

import pytest

from serve.cluster.control.state import Model
from serve.cluster.messages import Order
from serve.settings import ModelSettings

TICKETS = map(str, itertools.count())


def order(source, revision=None, **options):
    return Order(next(TICKETS), ModelSettings(name="m", source=source, **options), None, revision)


def serve(model, order):
    """Gives the order, lets whatever it began succeed, and returns the source that then serves."""
    model.load(order)
    if model.pending:
        model.promote()
    return model.current and model.current.settings.source


@pytest.fixture
def model():
    model = Model("m")
    serve(model, order("first", revision=1))
    return model


def test_frontends_that_start_together_share_one_version():
    model = Model("m")
    assert model.load(order("first", revision=0)) is model.load(order("first", revision=0))


def test_an_order_sent_again_has_no_further_effect(model):
    again = order("second")
    assert model.load(again) is model.load(again)
    assert not model.failures


def test_a_starting_frontend_undoes_no_swap_scale_or_unload(model):
    serve(model, order("swapped"))
    model.scale(3)
    assert serve(model, order("first", revision=1)) == "swapped"
    assert model.current.settings.replicas == 3
    model.unload()
    assert serve(model, order("first", revision=1)) is None


def test_a_starting_frontend_does_not_disturb_a_load(model):
    loading = model.load(order("swapped"))
    assert model.load(order("first", revision=1)) is model.current
    assert model.pending is loading


def test_a_higher_revision_rolls_out_and_an_older_frontend_cannot_revert_it(model):
    rolling = model.load(order("second", revision=2))
    assert model.load(order("first", revision=1)) is model.current
    assert model.load(order("second", revision=2)) is rolling
    model.promote()
    assert serve(model, order("first", revision=1)) == "second"


def test_a_higher_revision_changes_only_what_its_config_changed(model):
    serve(model, order("swapped"))
    version = model.current
    assert serve(model, order("first", revision=2)) == "swapped"
    serve(model, order("first", revision=3, replicas=4))
    assert model.current is version
    assert version.settings.replicas == 4


def test_a_failed_revision_can_be_tried_again_or_rolled_back(model):
    model.load(order("second", revision=2))
    model.abandon("no room")
    assert model.load(order("second", revision=2)) is model.pending is not None
    assert serve(model, order("first", revision=3)) == "first"


def test_a_version_with_no_replicas_must_run_once_to_replace_another(model):
    model.scale(0)
    pending = model.load(order("second", replicas=0))
    assert (model.wanted(model.current), model.wanted(pending)) == (0, 1)
    model.promote()
    assert model.wanted(pending) == 0


def test_a_first_load_with_no_replicas_is_tried_too_unless_a_config_declares_it():
    for revision, replicas in [(None, 1), (0, 0)]:
        model = Model("m")
        assert model.wanted(model.load(order("first", revision, replicas=0))) == replicas
