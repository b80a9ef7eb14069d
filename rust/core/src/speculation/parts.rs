/// Which parts of Ouroboros are on. `docs/speculation.md` describes each.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct Parts {
    pub phrases: bool,
    pub jacobi: bool,
    pub branches: usize,
    pub harvest: bool,
    pub refine: bool,
    pub runners_up: usize,
}

impl Default for Parts {
    fn default() -> Self {
        Self {
            phrases: true,
            jacobi: true,
            branches: 3,
            harvest: true,
            refine: true,
            runners_up: 3,
        }
    }
}
