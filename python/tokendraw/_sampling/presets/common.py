"""The stages of koboldcpp and text-generation-webui. Front ends send them to every server, so each
preset reads them."""

from .params import Fields, Params, clamp

OFF: Fields = {"tail_free": 1.0, "top_a": 0.0, "smoothing_factor": 0.0, "smoothing_curve": 1.0}


def common_stages(params: Params) -> Fields:
    return {
        "tail_free": clamp(params.number("tfs tfs_z", 1.0)),
        "top_a": max(params.number("top_a", 0.0), 0.0),
        "smoothing_factor": max(params.number("smoothing_factor", 0.0), 0.0),
        "smoothing_curve": params.number("smoothing_curve", 1.0),
    }
