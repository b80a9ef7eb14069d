use std::sync::{Mutex, MutexGuard};

use numpy::PyArray1;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList, PyType};
use tokendraw_core::sampling::{self as core, LogprobRequest};

use crate::arrays::rows::{Step, Steps};
use crate::convert::{self, Optional};
use crate::errors::{MANY_TOKENS, run, run_long};
use crate::locks::{DETACH, exclusive};
use crate::sampling::distribution::{Distribution, id_array};
use crate::sampling::reports::{Explanation, Logprobs};
use crate::sampling::settings::Plan;
use crate::sampling::verify::{HostRows, Job, Verified};
use crate::sampling::watermark::Watermark;
use crate::text::vocabulary::Vocabulary;

/// Draws the tokens of one sequence. A call that raises leaves it as it was.
///
/// `seed` is 64 bits, and None takes one from the OS. DRY with text breakers needs a `vocabulary`,
/// and so does a reasoning budget with texts. A `watermark` marks the output. A sampler serves one thread
/// at a time.
#[pyclass(frozen, weakref, module = "tokendraw")]
pub struct Sampler {
    inner: Mutex<core::Sampler>,
    /// The settings that it was made with.
    #[pyo3(get)]
    settings: Py<PyAny>,
}

impl Sampler {
    pub fn of(inner: core::Sampler, settings: Py<PyAny>) -> Self {
        Self { inner: inner.into(), settings }
    }

    pub fn lock(&self) -> PyResult<MutexGuard<'_, core::Sampler>> {
        exclusive("sampler", &self.inner)
    }

    /// Converts the arguments for one row, and calls the core with them.
    #[inline]
    fn step<T>(
        &self,
        logits: &Bound<PyAny>,
        mask: Optional,
        ids: Optional,
        work: impl FnOnce(&mut core::Sampler, core::Input) -> tokendraw_core::Result<T>,
    ) -> PyResult<T> {
        let step = Step::new(logits, mask, ids)?;
        let (input, mut sampler) = (step.input()?, self.lock()?);
        run(|| work(&mut sampler, input))
    }
}

#[pymethods]
impl Sampler {
    #[new]
    #[pyo3(signature = (settings, seed=None, prompt=None, vocabulary=None, *, watermark=None), text_signature = "(settings, seed=None, prompt=(), vocabulary=None, *, watermark=None)")]
    fn new(
        settings: Bound<PyAny>,
        seed: Optional,
        prompt: Optional,
        vocabulary: Optional,
        watermark: Optional,
    ) -> PyResult<Self> {
        let (plan, watermark) = (Plan::of(&settings)?, Watermark::of(watermark)?);
        let seed = match seed {
            Some(seed) => convert::word("seed", seed)?,
            None => run(core::noise::random_seed)?,
        };
        let prompt = prompt.map_or(Ok(Vec::new()), |prompt| convert::ids("prompt", prompt))?;
        let vocabulary = vocabulary
            .map(|value| {
                convert::instance::<Vocabulary>("vocabulary", "a tokendraw.Vocabulary", value)
            })
            .transpose()?;
        let make = |tables: Option<(&_, Option<core::Encode>)>| {
            core::Sampler::with_tables(plan, seed, &prompt, tables, DETACH)
        };
        let inner = run(|| match vocabulary {
            Some(known) => known.get().with_tables(|tables, encode| make(Some((tables, encode)))),
            None => make(None),
        })?;
        Ok(Self::of(watermark.iter().fold(inner, core::Sampler::with_watermark), settings.unbind()))
    }

    /// Draws the next token from one row of logits, commits it and returns it.
    ///
    /// `mask` is an int32 bitmask or a bool array, set where a token is allowed. With `ids`, `logits`
    /// holds only those candidates.
    #[pyo3(signature = (logits, mask=None, ids=None))]
    fn sample(&self, logits: &Bound<PyAny>, mask: Optional, ids: Optional) -> PyResult<u32> {
        self.step(logits, mask, ids, |sampler, input| sampler.sample(input))
    }

    /// Draws and commits the token that `sample` would, and reports it with the `top` likeliest.
    ///
    /// `mode` is "raw" for the model's softmax, "adjusted" for that after the mask, bias, bans,
    /// penalties and DRY, or "final" for the distribution drawn from. With `ids`, "raw" needs the whole
    /// row's `logsumexp`. With `survivors`, the report lists the ids that the draw came from.
    #[pyo3(signature = (logits, top=None, mode="raw", mask=None, ids=None, logsumexp=None, *, survivors=false))]
    #[pyo3(
        text_signature = "($self, logits, top=5, mode='raw', mask=None, ids=None, logsumexp=None, *, survivors=False)"
    )]
    fn sample_with_logprobs(
        &self,
        logits: &Bound<PyAny>,
        top: Optional,
        mode: &str,
        mask: Optional,
        ids: Optional,
        logsumexp: Option<f64>,
        survivors: bool,
    ) -> PyResult<Logprobs> {
        let request = LogprobRequest {
            top: convert::count_or("top", top, 5)?,
            mode: run(|| mode.parse())?,
            logsumexp,
            survivors,
        };
        self.step(logits, mask, ids, |sampler, input| sampler.sample_with_logprobs(input, request))
            .map(Into::into)
    }

    /// Exactly what the next draw comes from. It changes nothing.
    #[pyo3(signature = (logits, mask=None, ids=None))]
    fn distribution(
        &self,
        logits: &Bound<PyAny>,
        mask: Optional,
        ids: Optional,
    ) -> PyResult<Distribution> {
        self.step(logits, mask, ids, |sampler, input| sampler.distribution(input)).map(Distribution)
    }

    /// A new float32 row after every stage, with removed tokens at -inf. It changes nothing.
    #[pyo3(signature = (logits, mask=None))]
    fn process<'py>(
        &self,
        logits: &Bound<'py, PyAny>,
        mask: Optional,
    ) -> PyResult<Bound<'py, PyArray1<f32>>> {
        Ok(PyArray1::from_vec(
            logits.py(),
            self.step(logits, mask, None, |sampler, input| sampler.process(input))?,
        ))
    }

    /// How many tokens and how much mass survive each stage. It changes nothing.
    #[pyo3(signature = (logits, mask=None, ids=None))]
    fn explain(
        &self,
        logits: &Bound<PyAny>,
        mask: Optional,
        ids: Optional,
    ) -> PyResult<Explanation> {
        self.step(logits, mask, ids, |sampler, input| sampler.explain(input)).map(Explanation)
    }

    /// Commits the accepted tokens of a draft and one more, up to an end token, a loop or
    /// `max_tokens`.
    ///
    /// `logits` has one row for the committed text and then one for each node. `rule` is "match",
    /// "rejection" (the default with `draft_distributions`) or "block". `masks` is one mask a row, or a
    /// function from the draft tokens accepted so far to the next mask. `logprobs` asks for a report on
    /// each token, with that many of the likeliest.
    #[pyo3(signature = (logits, draft, draft_distributions=None, rule=None, max_tokens=None, masks=None, ids=None, *, logprobs=None, mode="raw", logsumexp=None, survivors=false))]
    fn verify(
        &self,
        logits: &Bound<PyAny>,
        draft: &Bound<PyAny>,
        draft_distributions: Optional,
        rule: Option<&str>,
        max_tokens: Optional,
        masks: Optional,
        ids: Optional,
        logprobs: Optional,
        mode: &str,
        logsumexp: Optional,
        survivors: bool,
    ) -> PyResult<Verified> {
        let job =
            Job::new(draft, draft_distributions, rule, max_tokens, logprobs, mode, survivors)?;
        let make_mask = masks.filter(|masks| masks.is_callable());
        let steps = Steps::new(
            job.rows(),
            "one for the committed text and one for each draft node",
            logits,
            masks.filter(|_| make_mask.is_none()),
            ids,
            logsumexp,
        )?;
        let mut rows = HostRows::new(&steps, 0, job.rows(), make_mask);
        let mut sampler = self.lock()?;
        run(|| job.verify(&mut sampler, &mut rows)).map(Into::into)
    }

    /// Commits tokens that came from elsewhere. Mirostat and adaptive state stay as they are.
    fn accept(&self, tokens: &Bound<PyAny>) -> PyResult<()> {
        let ids = convert::id_or_ids("tokens", tokens)?;
        let sampler = &mut *self.lock()?;
        run_long(tokens.py(), ids.len() > MANY_TOKENS, || sampler.accept(&ids))
    }

    /// Takes back the last `n` tokens and all the state that they moved. The prompt stays.
    fn rewind(&self, n: &Bound<PyAny>) -> PyResult<()> {
        let (count, mut sampler) = (convert::count("n", n)?, self.lock()?);
        run(|| sampler.rewind(count))
    }

    /// A copy. With a `stream`, its seed is derived from this one's and that number.
    #[pyo3(signature = (stream=None))]
    fn fork(&self, py: Python, stream: Optional) -> PyResult<Self> {
        let stream = stream.map(|stream| convert::word("stream", stream)).transpose()?;
        Ok(Self { inner: self.lock()?.fork(stream).into(), settings: self.settings.clone_ref(py) })
    }

    /// The ids that bias, bans, penalties and DRY will change in the next row, and a token that is
    /// forced there, as a sorted array.
    fn adjusted_ids<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyArray1<i64>>> {
        let sampler = self.lock()?;
        Ok(id_array(py, &run(|| Ok(sampler.adjusted_ids()))?))
    }

    /// The rows, ids and amounts of DRY's edits, in the next row and in those along a `draft` chain.
    fn _dry_losses<'py>(&self, draft: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let (py, draft) = (draft.py(), convert::ids("draft", draft)?);
        let mut sampler = self.lock()?;
        let rows = run(|| sampler.dry_losses(&draft))?;
        let places = (0..).zip(&rows).flat_map(|(place, row)| row.iter().map(move |_| place));
        let (ids, losses): (Vec<_>, Vec<_>) = rows.iter().flatten().copied().unzip();
        let places = PyArray1::<i64>::from_iter(py, places);
        Ok((places, id_array(py, &ids), PyArray1::from_vec(py, losses))
            .into_pyobject(py)?
            .into_any())
    }

    /// The prompt and every token since, as a new list.
    #[getter]
    fn history<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyList>> {
        PyList::new(py, self.lock()?.history())
    }

    /// Whether the output ends in a loop, by the settings' `loop_repeats`. The text should end there.
    #[getter]
    fn looping(&self) -> PyResult<bool> {
        Ok(self.lock()?.is_looping())
    }

    /// The length of the history.
    #[getter]
    fn position(&self) -> PyResult<usize> {
        Ok(self.lock()?.history().len())
    }

    /// The seed in use, also when it came from the OS.
    #[getter]
    fn seed(&self) -> PyResult<u64> {
        Ok(self.lock()?.seed())
    }

    /// Whether the output carries a watermark. Under greedy settings it cannot.
    #[getter]
    fn watermarked(&self) -> PyResult<bool> {
        Ok(self.lock()?.is_watermarked())
    }

    fn __copy__(&self, py: Python) -> PyResult<Self> {
        self.fork(py, None)
    }

    fn __deepcopy__(&self, memo: &Bound<PyAny>) -> PyResult<Self> {
        self.fork(memo.py(), None)
    }

    fn __repr__(&self) -> String {
        self.lock().map_or("<Sampler in use>".into(), |sampler| {
            format!(
                "<Sampler with seed {} at position {}>",
                sampler.seed(),
                sampler.history().len()
            )
        })
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, pyo3::types::PyTuple>> {
        let sampler = self.lock()?;
        let state = PyBytes::new(py, &run(|| sampler.to_bytes())?);
        (py.get_type::<Self>().getattr("_restore")?, (&self.settings, state)).into_pyobject(py)
    }

    /// Stored pickles name this method.
    #[classmethod]
    fn _restore(class: &Bound<PyType>, settings: Bound<PyAny>, state: &[u8]) -> PyResult<Self> {
        let plan = Plan::of(&settings)?;
        let inner = run_long(class.py(), state.len() / 4 > MANY_TOKENS, || {
            core::Sampler::from_bytes(plan, state)
        })?;
        Ok(Self { inner: inner.into(), settings: settings.unbind() })
    }
}
