//! A body's tools.

use super::body::{Body, blame};
use crate::error::Result;
use crate::tools::{ToolChoice, ToolFormat, Tools};

pub fn read_tools(body: &mut Body) -> Result<Option<Tools>> {
    let tools = body.read_as("tools", |_, value| Tools::read(value))?.flatten();
    let choice =
        body.read_as("tool_choice", |_, value| ToolChoice::read(&value))?.unwrap_or_default();
    choice.check(tools.as_ref()).map_err(blame("tool_choice"))?;
    let is_parallel = body.flag("parallel_tool_calls")?.unwrap_or(true);
    let format = body.read_as("tool_format", |key, value| ToolFormat::named(value.text(key)?))?;
    Ok(tools.map(|mut tools| {
        (tools.choice, tools.is_parallel, tools.format) = (choice, is_parallel, format);
        tools
    }))
}
