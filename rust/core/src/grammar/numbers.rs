//! A schema's large numbers. llguidance holds each as an `f64`, and writes an integer through an `i64`.

use serde_json::{Map, Number, Value as Json};

/// The largest `f64` that fits an `i64` with either sign.
const WIDEST: f64 = (i64::MAX as f64).next_down();
/// Each keyword, and the side of it on which numbers are allowed.
const BOUNDS: [(&str, f64); 4] =
    [("minimum", 1.0), ("exclusiveMinimum", 1.0), ("maximum", -1.0), ("exclusiveMaximum", -1.0)];

/// How far the nearest `f64` lies above an integer.
fn rounding(number: &Number) -> i128 {
    number.as_i128().map_or(0, |whole| whole as f64 as i128 - whole)
}

/// An integer within `value` that would be written as another.
pub fn inexact_integer(value: &Json) -> Option<&Number> {
    match value {
        Json::Number(number) => Some(number).filter(|number| rounding(number) != 0),
        Json::Array(items) => items.iter().find_map(inexact_integer),
        Json::Object(members) => members.values().find_map(inexact_integer),
        _ => None,
    }
}

/// Moves each bound that llguidance cannot hold inwards, so that no number beyond it is written.
pub fn narrow_bounds(schema: &mut Map<String, Json>) {
    for (keyword, inwards) in BOUNDS {
        let Some(Json::Number(number)) = schema.get(keyword) else { continue };
        let Some(nearest) = number.as_f64() else { continue };
        if nearest * inwards < -WIDEST {
            schema[keyword] = (-WIDEST * inwards).into();
        } else if rounding(number) as f64 * inwards < 0.0 {
            schema[keyword] = ((nearest * inwards).next_up() * inwards).into();
        }
    }
}
