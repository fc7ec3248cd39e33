"""Labels, descriptions and number formats of the table columns."""

from typing import NamedTuple


class TableColumn(NamedTuple):
    """In a label, ↓ means that lower is better, and ↑ that higher is."""

    label: str
    description: str = ""
    format_spec: str = "z.4f"


COLUMNS = {
    "sirmse": TableColumn(
        "siRMSE ↓", "The scale-invariant root mean square error of log depth. It ignores a wrong scale."
    ),
    "rmse": TableColumn("RMSE (m) ↓", "The root mean square error in metres."),
    "mae": TableColumn("MAE (m) ↓", "The mean absolute error in metres."),
    "rel": TableColumn("REL ↓", "The mean error as a share of the true depth, so 0.1 is 10%."),
    "delta1": TableColumn("δ1 ↑", "The share of pixels within a factor of 1.25 of the truth."),
    "delta2": TableColumn("δ2 ↑", "The same within a factor of 1.25 squared."),
    "delta3": TableColumn("δ3 ↑", "The same within a factor of 1.25 cubed."),
    "edge_f1": TableColumn("edge F1 ↑", "How well the edges of the depth match the true ones, from 0 to 1."),
    "gain": TableColumn("gain ↑", "The share by which the siRMSE is lower than the base's.", "+z.1%"),
    "gain_low": TableColumn("from", "The lower end of the gain's 95% confidence interval.", "+z.1%"),
    "gain_high": TableColumn(
        "to", "Its upper end. If 0 lies between the two, the gain may be chance.", "+z.1%"
    ),
    "pa": TableColumn(
        "PA ↑", "The share of the certain pixels (sigma below the median) that are accurate (within δ1)."
    ),
    "pu": TableColumn("PU ↑", "The share of the inaccurate pixels that are uncertain."),
    "pavpu": TableColumn(
        "PAvPU ↑", "The share of pixels that are accurate and certain, or inaccurate and uncertain."
    ),
    "ause": TableColumn(
        "AUSE ↓", "The area under the sparsification error of REL. It is 0 for a perfect ranking."
    ),
    "aurg": TableColumn(
        "AURG ↑", "The area under the random gain of REL. It is about 0 for a random ranking."
    ),
    "nll": TableColumn(
        "NLL ↓",
        "The Gaussian negative log-likelihood of the depth in metres. "
        "Rare large errors, as after measured points, raise it much.",
    ),
    "coverage50": TableColumn(
        "in 50%", "The share of pixels inside the 50% interval, which should be 50%.", ".1%"
    ),
    "coverage90": TableColumn(
        "in 90%", "The share of pixels inside the 90% interval, which should be 90%.", ".1%"
    ),
    "width90": TableColumn(
        "width ↓", "The mean width of the 90% interval in log depth, so 0.2 is about ±10%."
    ),
    "scale_ratio": TableColumn(
        "scale", "The mean ratio of predicted to true depth, which should be 1.", ".2f"
    ),
    "rel_no_camera": TableColumn("REL, no camera ↓", "The same if the camera is not passed."),
    "coverage90_no_camera": TableColumn("in 90%, no camera", "The same if the camera is not passed.", ".1%"),
    "width90_no_camera": TableColumn("width, no camera ↓", "The same if the camera is not passed."),
    "flagged": TableColumn("flagged", "The share of images that the detector calls unfamiliar.", ".1%"),
    "width90_constant": TableColumn(
        "constant width", "The width of the fixed share of depth that holds 90% of the pixels."
    ),
    "interval_score": TableColumn(
        "interval score ↓",
        "The 90% interval's width plus 20 times the distance by which it misses, in log depth.",
    ),
    "interval_score_constant": TableColumn(
        "constant score", "The interval score of the best fixed share of depth."
    ),
    "ranking": TableColumn(
        "ranking ↑", "1 if sigma orders the errors perfectly, and about 0 if it does so by chance."
    ),
    "share": TableColumn("share of weight", "The member's mean weight in the ensemble.", ".1%"),
    "images": TableColumn("images", "The number of scored images in the group.", ".0f"),
    "base": TableColumn(
        "base ↓", "The base's siRMSE on the group's images, which is where the expert started."
    ),
    "expert": TableColumn("expert ↓", "The expert's siRMSE on the group's images."),
    "expert_on_all": TableColumn("expert on all ↓", "The expert's siRMSE on all images."),
    "auroc": TableColumn(
        "AUROC ↑", "The chance that an unfamiliar image scores above a familiar one. Guessing gives 0.5."
    ),
    "aupr_in": TableColumn("AUPR in ↑", "The area under the precision-recall curve for the familiar images."),
    "aupr_out": TableColumn("AUPR out ↑", "The same for the unfamiliar images."),
    "fpr95": TableColumn(
        "FPR95 ↓", "The share of unfamiliar images that are accepted when 95% of familiar ones are."
    ),
    "flagged_familiar": TableColumn(
        "flags in ↓", "The share of familiar images flagged at the run's threshold.", ".1%"
    ),
    "flagged_unfamiliar": TableColumn("flags out ↑", "The share of unfamiliar images flagged there.", ".1%"),
}
METHOD_DESCRIPTIONS = {
    "ensemble": "What predict gives. The JSON calls it meta.",
    "model": "What predict gives. The JSON calls it meta.",
    "base": "The first member alone.",
    "mean": "The plain average of all members.",
    "softmax_precision": 'Weights of softmax(1/σ²). This is the ensemble paper\'s "Inverse Variance-Weighted" row.',
    "inverse_variance": "Weights in proportion to 1/σ².",
    "category_oracle": "The expert of each image's room group, or the base where there is none.",
    "pixel_oracle": "The member that is nearest the truth at each pixel. It reads the truth, so it is only a bound.",
    "distilled": "The single network that was trained to imitate the ensemble.",
}
