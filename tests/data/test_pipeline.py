import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from flaxcnn.data import pipeline


@given(st.integers(1, 50), st.integers(1, 20), st.integers(0, 2**32 - 1), st.integers(0, 3))
def test_every_epoch_has_every_example(examples, batch_size, seed, epoch):
    order = pipeline.Order(examples, batch_size, seed)
    indices = order.indices(
        range(epoch * order.steps_per_epoch, (epoch + 1) * order.steps_per_epoch)
    )
    assert sorted(indices.ravel()[:examples]) == list(range(examples))
    assert indices.size - examples < batch_size


def test_order_changes_with_epoch_and_seed():
    orders = [
        pipeline.Order(50, 50, seed).indices(range(e, e + 1)) for seed in (0, 1) for e in (0, 1)
    ]
    assert len({order.tobytes() for order in orders}) == 4


@given(st.integers(1, 12), st.integers(1, 4), st.integers(1, 15), st.data())
def test_blocks_cover_the_remaining_steps_within_epochs(per_epoch, epochs, size, data):
    start = data.draw(st.integers(0, per_epoch * epochs))
    blocks = pipeline.Blocks(per_epoch, start, epochs, size)
    listed = [blocks[i] for i in range(len(blocks))]
    assert [step for block in listed for step in block] == list(range(start, per_epoch * epochs))
    assert all(0 < len(b) <= size and b[0] // per_epoch == b[-1] // per_epoch for b in listed)


class Recording:
    shape = (11, 1, 1, 1)

    def __init__(self):
        self.read = []

    def __getitem__(self, indices):
        self.read += indices.tolist()
        return indices.astype(np.uint8).reshape(-1, 1, 1, 1)


def test_processes_read_only_their_share_and_each_example_once():
    first, second = Recording(), Recording()
    for images, rows in ((first, [0, 1]), (second, [2, 3])):
        with pipeline.read(pipeline.EvaluationBatches(images, 4, np.array(rows)), 0) as batches:
            assert len(list(batches)) == 3
    assert (sorted(first.read), sorted(second.read)) == ([0, 1, 4, 5, 8, 9], [2, 3, 6, 7, 10])

    images, order = Recording(), pipeline.Order(11, 4, 0)
    blocks = pipeline.Blocks(order.steps_per_epoch, 0, 1, 1)
    pixels, labels = pipeline.TrainingBatches(
        order, blocks, np.array([2, 3]), np.arange(11), images
    )[1]
    assert (
        images.read
        == labels[0].tolist()
        == pixels.ravel().tolist()
        == order.indices(range(1, 2))[0, 2:].tolist()
    )
