"""What names mean, and which metric a run is ranked by."""

import pytest

from gpuherd.agent.telemetry import metric_names
from gpuherd.agent.telemetry.metric_names import Goal


def offered(text):
    """Each name has ten points, or as many as follow its `*`."""
    pairs = (word.partition("*")[::2] for word in text.split())
    return metric_names.splits({name: int(count or 10) for name, count in pairs})


@pytest.mark.parametrize(
    ("names", "chosen", "split", "low"),
    [
        ("train_loss val_rmse", "val_rmse", "validation", True),
        ("train_loss eval_loss eval_top5 eval_top1", "eval_top1", "validation", False),
        ("loss accuracy val_loss val_top5_accuracy val_accuracy", "val_accuracy", "validation", False),
        ("loss acc val_loss", "val_loss", "validation", True),
        ("train_loss valid_loss accuracy", "accuracy", "validation", False),
        ("train_loss*500 acc*500 valid_loss", "valid_loss", "validation", True),
        ("loss*500 acc*500 coco/bbox_mAP_50 coco/bbox_mAP_s coco/bbox_mAP", "coco/bbox_mAP", "validation", False),
        ("loss*500 accuracy/top5 accuracy/top1", "accuracy/top1", "validation", False),
        ("loss*500 decode.acc_seg*500 aAcc mAcc mIoU", "mIoU", "validation", False),
        (
            "metrics/precision(B) metrics/mAP50(B) metrics/mAP50-95(B) val/box_loss",
            "metrics/mAP50-95(B)",
            "validation",
            False,
        ),
        ("metrics/recall metrics/mAP_0.5 metrics/mAP_0.5:0.95", "metrics/mAP_0.5:0.95", "validation", False),
        ("total_loss*90 bbox/AP50 bbox/APs bbox/AP", "bbox/AP", "validation", False),
        ("eval_precision eval_accuracy eval_f1 eval_runtime", "eval_f1", "validation", False),
        ("eval_loss eval_cer eval_wer", "eval_wer", "validation", True),
        ("eval_loss eval_mean_token_accuracy", "eval_loss", "validation", True),
        ("val_loss val_mean_absolute_error", "val_mean_absolute_error", "validation", True),
        ("val_loss val_brier_score", "val_brier_score", "validation", True),
        ("val_dice_loss val_loss", "val_loss", "validation", True),
        ("val_top1_error val_loss", "val_top1_error", "validation", True),
        ("val_acc_step*90 val_acc_epoch", "val_acc_epoch", "validation", False),
        ("val_acc_step*90 val_loss_epoch", "val_loss_epoch", "validation", True),
        ("val/acc_best val/acc test/acc*1", "val/acc", "validation", False),
        ("test_accuracy*0 valLoss*0", "valLoss", "validation", True),
        ("train_loss test_class_error test_loss test_coco_eval_bbox", "test_coco_eval_bbox", "test", False),
        ("lr train_loss val_examples val_wobble", "val_wobble", "validation", None),
        ("seed*0 accuracy*0", "accuracy", "unsaid", False),
        ("lr loss_scale entropy loss", "loss", "training", True),
        (
            "train/loss rollout/ep_rew_mean eval/mean_ep_length eval/mean_reward",
            "eval/mean_reward",
            "validation",
            False,
        ),
    ],
)
def test_the_headline_score_on_validation_data_is_chosen(names, chosen, split, low):
    best = metric_names.by_merit(offered(names))[0]
    assert (best, offered(names)[best], metric_names.lower_is_better(best)) == (chosen, split, low)


@pytest.mark.parametrize(
    ("asked", "names", "meant"),
    [
        ("loss", "loss val_loss", "loss"),
        ("loss", "loss/train loss/eval", "loss/eval"),
        ("train_loss", "loss val_loss", "loss"),
        ("val_loss", "train/epoch_loss validation/epoch_loss", "validation/epoch_loss"),
        ("val_loss", "train_loss test_loss", ""),
        ("test_bleu", "bleu/eval", ""),
        ("RMSE", "train_rmse eval_rmse", "eval_rmse"),
        ("val_acc", "eval_top5 eval_top1", "eval_top1"),
        ("val_acc", "val_acc5", ""),
        ("mAP", "metrics/mAP50(B) metrics/mAP50-95(B)", "metrics/mAP50-95(B)"),
        ("mAP50", "metrics/mAP50-95(B) metrics/mAP50(B)", "metrics/mAP50(B)"),
        ("loss", "loss_scale", ""),
        ("val_los", "val_loss", ""),
        ("val", "val_loss", ""),
    ],
)
def test_a_name_is_resolved_to_the_same_kind_and_split(asked, names, meant):
    assert metric_names.resolve(asked, offered(names)) == meant


@pytest.mark.parametrize(
    ("text", "goal"),
    [
        ("acc", ("acc", None, False)),
        ("odd:MAX:best", ("odd", False, True)),
        ("odd:best :min", ("odd", True, True)),
        (":best", ("", None, True)),
        ("mAP_0.5:0.95", ("mAP_0.5:0.95", None, False)),
    ],
)
def test_a_goal_is_a_name_with_suffixes(text, goal):
    assert Goal.parse(text) == goal


@pytest.mark.parametrize(
    ("name", "role"),
    [
        ("Loss/train", "train_loss"),
        ("train_loss_step", "train_loss"),
        ("eval/loss", "eval_loss"),
        ("validation/epoch_loss", "eval_loss"),
        ("loss_scale", ""),
        ("g_loss", ""),
        ("train/learning_rate", "lr"),
        ("lr-Adam", "lr"),
        ("rate/tokens_per_s", "rate"),
        ("eval/samples_per_second", ""),
        ("train/train_steps_per_second", ""),
        ("time/data_wait", "data_wait"),
        ("bleu/eval", "bleu"),
        ("eval_top1", "accuracy"),
        ("val_acc5", ""),
    ],
)
def test_roles_are_known_in_their_usual_spellings(name, role):
    assert metric_names.role(name) == role
