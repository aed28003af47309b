from workers.process.progress import ProgressBuffer, call_id


def test_sealing_a_finished_batch_says_nothing_of_the_next_one():
    progress = ProgressBuffer()
    progress.begin(3, watched=True)
    progress.claim(call_id(3, 0), None)
    assert progress.close_batch(2).batch == 2
    assert progress.claim(call_id(3, 1), b"value")
