//! An output as a chat's message, whole or in pieces.

/// One call of a tool, or a piece of it. The `id` and the `name` come whole, in the first piece.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ToolCall {
    /// The call's place among the output's calls.
    pub index: usize,
    /// What a tool's result quotes to say which call it answers.
    pub id: String,
    /// The function that is called.
    pub name: String,
    /// The arguments as a JSON object. A call that was cut off has only the start of one.
    pub arguments: String,
    /// Whether the call has ended. Of the pieces, only the last says so.
    pub is_complete: bool,
}

/// The sections of an output, without their tags.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Message {
    /// The thinking, less the white space at its ends.
    pub reasoning: String,
    /// The answer's text, without the thinking or the calls.
    pub content: String,
    /// The calls, in order.
    pub tool_calls: Vec<ToolCall>,
    /// The number of tokens between the thinking block's tags.
    pub reasoning_tokens: usize,
}

impl Message {
    /// Adds the piece that follows.
    pub fn append(&mut self, piece: &Self) {
        self.reasoning += &piece.reasoning;
        self.content += &piece.content;
        self.reasoning_tokens += piece.reasoning_tokens;
        for call in &piece.tool_calls {
            let whole = self.call(call.index);
            whole.id += &call.id;
            whole.name += &call.name;
            whole.arguments += &call.arguments;
            whole.is_complete |= call.is_complete;
        }
    }

    /// The call with this index, which must not come before the last one.
    pub(super) fn call(&mut self, index: usize) -> &mut ToolCall {
        if self.tool_calls.last().is_none_or(|last| last.index != index) {
            self.tool_calls.push(ToolCall { index, ..ToolCall::default() });
        }
        self.tool_calls.last_mut().expect("one was just added")
    }
}
