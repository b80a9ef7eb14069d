use std::cell::Cell;
use std::sync::OnceLock;

use fearless_simd::Level;

use crate::{Error, Result};

/// An instruction set that this machine can run.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct SimdLevel {
    name: &'static str,
    pub(super) proof: Level,
}

thread_local!(static FORCED: Cell<Option<SimdLevel>> = const { Cell::new(None) });

/// Runs `work` with this thread's sampling on the given instruction set, to compare them.
#[doc(hidden)]
pub fn with_simd_level<T>(level: SimdLevel, work: impl FnOnce() -> T) -> T {
    let before = FORCED.replace(Some(level));
    let result = work();
    FORCED.set(before);
    result
}

impl SimdLevel {
    /// Every instruction set of this machine, the best first.
    pub fn available() -> Vec<Self> {
        let mut levels = Vec::new();
        #[cfg(target_arch = "x86_64")]
        {
            levels.extend(Level::new().as_avx512().map(|simd| ("avx512", Level::Avx512(simd))));
            levels.extend(Level::new().as_avx2().map(|simd| ("avx2", Level::Avx2(simd))));
        }
        #[cfg(target_arch = "aarch64")]
        levels.extend(Level::new().as_neon().map(|simd| ("neon", Level::Neon(simd))));
        levels.push(("scalar", Level::fallback()));
        levels.into_iter().map(|(name, proof)| Self { name, proof }).collect()
    }

    /// The one that `TOKENDRAW_SIMD` names, or else the best. The variable is read once.
    pub fn chosen() -> Result<Self> {
        static CHOSEN: OnceLock<Result<SimdLevel, String>> = OnceLock::new();
        let choose = || {
            let levels = Self::available();
            let wanted = std::env::var("TOKENDRAW_SIMD").unwrap_or_default();
            let fits =
                |level: &&Self| wanted.is_empty() || level.name.eq_ignore_ascii_case(&wanted);
            levels.iter().find(fits).copied().ok_or_else(|| {
                let names: Vec<_> = levels.iter().map(|level| level.name).collect();
                format!("TOKENDRAW_SIMD must be one of {names:?} on this machine, got {wanted:?}")
            })
        };
        CHOSEN.get_or_init(choose).clone().map_err(Error::Invalid)
    }

    pub(crate) fn current() -> Result<Self> {
        FORCED.get().map_or_else(Self::chosen, Ok)
    }

    /// Whether a fused multiply-add may be emulated, which makes the quick sums slower than a softmax in `f64`.
    pub(crate) fn is_scalar(self) -> bool {
        self.name == "scalar"
    }

    /// "avx512", "avx2", "neon" or "scalar".
    pub fn name(self) -> &'static str {
        self.name
    }
}

/// Compiles `$body` for each instruction set, and runs the one that `$level` names.
///
/// Unlike `fearless_simd::dispatch!` it leaves out the SSE levels, which have no fused multiply-add.
macro_rules! dispatch {
    ($level:expr, $simd:ident => $body:expr) => {
        match $level.proof {
            #[cfg(target_arch = "x86_64")]
            fearless_simd::Level::Avx512($simd) => $simd.vectorize(
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "x86_64")]
            fearless_simd::Level::Avx2($simd) => $simd.vectorize(
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "aarch64")]
            fearless_simd::Level::Neon($simd) => $simd.vectorize(
                #[inline(always)]
                || $body,
            ),
            _ => {
                let $simd = fearless_simd::Fallback::new();
                $simd.vectorize(
                    #[inline(always)]
                    || $body,
                )
            }
        }
    };
}
pub(super) use dispatch;
