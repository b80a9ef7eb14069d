use std::path::PathBuf;

/// Everything that can go wrong. A call that fails changes nothing.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A bad setting, id or size.
    #[error("{0}")]
    Invalid(String),
    /// A value of the wrong type.
    #[error("{0}")]
    Type(String),
    /// A bad request body, which a server answers with status 400.
    #[error("{cause}")]
    Request {
        /// The body's key that is at fault, if there is one.
        param: Option<String>,
        /// What is wrong with the body.
        cause: Box<Error>,
    },
    /// Parts of one row's input that do not fit each other. The mistake is the host's and not the request's,
    /// so a batch never skips the row.
    #[error("{0}")]
    Shape(String),
    /// NaN or +inf in a row, or no token left to draw.
    #[error("{0}")]
    Logits(String),
    /// A request's own settings, grammar or banned strings leave no token, where the model's row has some.
    #[error("{0}")]
    DeadEnd(String),
    /// Saved data that is damaged, or of another kind or version.
    #[error("{0}")]
    Damaged(String),
    /// An engine's queue has no room.
    #[doc(hidden)]
    #[error("{0}")]
    QueueFull(String),
    /// Some rows failed, in a call that takes many.
    #[error("bad rows {rows:?} in the batch; the first: {first}")]
    Batch {
        /// The indices of the rows that failed, ascending.
        rows: Vec<usize>,
        /// Why the first of those rows failed.
        first: Box<Error>,
    },
    /// A file could not be read or written.
    #[error("{}: {source}", path.display())]
    Io {
        /// The file's path.
        path: PathBuf,
        /// The operating system's error.
        source: std::io::Error,
    },
    /// The error of a caller's own callback, passed through.
    #[error("{0}")]
    Callback(Box<dyn std::error::Error + Send + Sync>),
    /// A fault in tokendraw itself, such as a panic that was caught.
    #[error("a bug in tokendraw: {0}")]
    Bug(String),
    /// A row on a device waits for the next transfer. The call that shares the transfer tries again.
    #[doc(hidden)]
    #[error("a bug in tokendraw: a row is still on its way from the device")]
    Deferred,
    /// A callback's error that is no request's fault, such as Ctrl-C. A batch fails the whole call for this,
    /// where a [`Callback`](Self::Callback) ends only one request.
    #[error("{0}")]
    Interrupt(Box<dyn std::error::Error + Send + Sync>),
}

impl Error {
    /// Turns the payload from [`std::panic::catch_unwind`] into an [`Error::Bug`].
    pub fn from_panic(panic: &(dyn std::any::Any + Send)) -> Self {
        Self::Bug(Self::panic_message(panic).into())
    }

    pub(crate) fn panic_message(panic: &(dyn std::any::Any + Send)) -> &str {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("unknown")
    }

    /// Splits the results of a batch into its values and, if any row failed, one error for them all.
    pub(crate) fn partition<T>(
        results: impl Iterator<Item = Result<T>>,
    ) -> (Vec<Option<T>>, Option<Self>) {
        let (mut values, mut rows, mut first) = (Vec::new(), Vec::new(), None);
        for (row, result) in results.enumerate() {
            values.push(result.map_err(|error| (rows.push(row), first.get_or_insert(error))).ok());
        }
        (values, first.map(|first| Self::Batch { rows, first: first.into() }))
    }
}

/// A result whose error is [`Error`] by default.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Returns [`Error::Invalid`], or the variant named first, with the formatted message unless the
/// condition holds.
macro_rules! ensure {
    ($variant:ident: $condition:expr, $($message:tt)+) => {
        match $condition {
            true => {}
            false => return Err($crate::Error::$variant(format!($($message)+))),
        }
    };
    ($condition:expr, $($message:tt)+) => {
        $crate::error::ensure!(Invalid: $condition, $($message)+)
    };
}
pub(crate) use ensure;
