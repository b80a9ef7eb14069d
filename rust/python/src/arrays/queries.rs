//! The core's queries as the arrays that `summaries.py` takes, and its answers read back from words.

use numpy::{Element, IntoPyArray, PyArray1, PyArray2, PyArrayMethods};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use tokendraw_core::device::{Findings, FollowUp, Query, Summary};

/// The device may work on a float32 copy of a group's rows, so a group holds no more logits than this.
const GROUP_LOGITS: usize = 1 << 25;
/// The device finds the maximum of each so many logits. Those after the last whole block are all sent.
const BLOCK: usize = 64;

pub struct Words<'a>(pub &'a [u32]);

impl<'a> Words<'a> {
    fn take<T: bytemuck::Pod>(&mut self, count: usize) -> PyResult<&'a [T]> {
        let words = self.0.split_off(..count).map(bytemuck::cast_slice);
        words.ok_or_else(|| PyRuntimeError::new_err("a bug in tokendraw: a summary is too short"))
    }
}

/// Things that the same tensor operations answer, each with its place among all.
type Group<'a, T> = Vec<(usize, &'a T)>;

/// `kind` begins with the length of the row.
fn grouped<'a, T, K: Ord>(
    mut all: Group<'a, T>,
    kind: impl Fn(&T) -> (usize, K),
) -> impl Iterator<Item = Group<'a, T>> {
    all.sort_by_key(|each| kind(each.1));
    let alike = all.chunk_by(|first, second| kind(first.1) == kind(second.1));
    let groups = alike.flat_map(|alike| alike.chunks(most_rows(kind(alike[0].1).0)));
    groups.map(Vec::from).collect::<Vec<_>>().into_iter()
}

fn most_rows(len: usize) -> usize {
    (GROUP_LOGITS / len).max(1)
}

fn array<T: Element>(py: Python, values: impl Iterator<Item = T>) -> Bound<PyArray1<T>> {
    values.collect::<Vec<_>>().into_pyarray(py)
}

/// A row of bytes for each of `queries`, which all have a mask or all have none.
fn masks<'py, 'a>(
    py: Python<'py>,
    queries: impl ExactSizeIterator<Item = &'a Query>,
) -> PyResult<Option<Bound<'py, PyArray2<u8>>>> {
    let (count, mut words) = (queries.len(), Vec::<u32>::new());
    queries
        .flat_map(|query| &query.mask)
        .for_each(|mask| words.extend(mask.iter().map(|word| word.to_le())));
    let bytes = || PyArray1::from_slice(py, bytemuck::cast_slice::<_, u8>(&words));
    (!words.is_empty()).then(|| bytes().reshape([count, 4 * words.len() / count])).transpose()
}

/// Python's `Heads`.
pub struct Heads<'a>(Group<'a, Query>);

impl<'a> Heads<'a> {
    pub fn group(queries: &'a [Query]) -> Vec<Self> {
        let kind = |query: &Query| {
            let mask = query.mask.as_ref().map(|_| query.is_mask_sparse);
            (query.len, (query.top.checked_ilog2(), query.scale.is_some(), mask))
        };
        grouped(queries.iter().enumerate().collect(), kind).map(Self).collect()
    }

    fn queries(&self) -> impl ExactSizeIterator<Item = &'a Query> + Clone {
        self.0.iter().map(|each| each.1)
    }

    /// How many tokens of the whole blocks are sent. One more than was asked for bounds the rest.
    fn top(&self) -> usize {
        self.queries().map(|query| query.top).max().filter(|&top| top > 0).map_or(0, |top| top + 1)
    }

    pub fn arguments<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let (first, queries, fields) = (self.0[0].1, self.queries(), PyDict::new(py));
        let owners = (0..)
            .zip(queries.clone())
            .flat_map(|(owner, query)| query.named.iter().map(move |_| owner));
        let named = queries.clone().flat_map(|query| &query.named).map(|&token| i64::from(token));
        let scales = queries.clone().flat_map(|query| query.scale).map(|scale| scale as f32);
        fields.set_item("rows", array(py, queries.clone().map(|query| query.row as i64)))?;
        fields.set_item("width", first.len)?;
        fields.set_item("block", BLOCK)?;
        fields.set_item("top", self.top())?;
        fields.set_item("owners", array::<i64>(py, owners))?;
        fields.set_item("named", array(py, named))?;
        fields.set_item("masks", if first.top > 0 { masks(py, queries)? } else { None })?;
        fields.set_item("is_mask_sparse", first.is_mask_sparse)?;
        fields.set_item("scales", first.scale.map(|_| array(py, scales)))?;
        Ok(fields)
    }

    /// Takes the parts that Python's `heads` returns, in its order.
    pub fn read(&self, words: &mut Words, summaries: &mut [Summary]) -> PyResult<()> {
        let (first, count, top) = (self.0[0].1, self.0.len(), self.top());
        let (extra, weighed) = (first.len % BLOCK, first.scale.map_or(0, |_| count));
        let (peaks, ends): (&[f32], &[f32]) = (words.take(count)?, words.take(count * extra)?);
        let mut named = Words(words.take(self.queries().map(|query| query.named.len()).sum())?);
        let (logits, ids): (&[f32], &[u32]) = (words.take(count * top)?, words.take(count * top)?);
        let ceilings: &[f32] = words.take(if top > 0 { count } else { 0 })?;
        let masses: &[f32] = words.take(weighed)?;
        for (index, &(place, query)) in self.0.iter().enumerate() {
            let end = &ends[index * extra..][..extra];
            let best = (index * top..(index + 1) * top).map(|at| (ids[at], logits[at]));
            let unsound = end.iter().find(|logit| logit.is_nan() || **logit == f32::INFINITY);
            summaries[place] = Summary {
                peak: *unsound.unwrap_or(&peaks[index]),
                named: named.take(query.named.len())?.to_vec(),
                top: best.chain(((query.len - extra) as u32..).zip(end.iter().copied())).collect(),
                ceiling: ceilings.get(index).copied().unwrap_or_default(),
                mass: masses.get(index).copied().unwrap_or_default(),
            };
        }
        Ok(())
    }
}

/// The row of each challenger, and then the id of each.
pub fn challenger_arguments<'py>(py: Python<'py>, asked: &[FollowUp]) -> Bound<'py, PyArray1<i64>> {
    let rows =
        asked.iter().flat_map(|each| each.challengers.iter().map(|_| each.query().row as i64));
    array(py, rows.chain(asked.iter().flat_map(|each| &each.challengers).map(|&id| id.into())))
}

pub fn read_challengers(words: &mut Words, asked: &[FollowUp]) -> PyResult<Vec<Findings>> {
    let read = |each: &FollowUp| {
        Ok(Findings { logits: words.take(each.challengers.len())?.to_vec(), ..Findings::default() })
    };
    asked.iter().map(read).collect()
}

/// Python's `Weighing`.
pub struct Weighing<'a> {
    /// Those that need their mass come first.
    asked: Group<'a, FollowUp>,
    needed: usize,
    /// A place in `asked`, and one among its probes.
    probes: Vec<(usize, usize)>,
    measured: usize,
}

impl<'a> Weighing<'a> {
    pub fn group(follow_ups: &'a [FollowUp]) -> Vec<Self> {
        let may_weigh = |each: &(usize, &FollowUp)| each.1.needs_mass || !each.1.probes.is_empty();
        let kind = |each: &FollowUp| (each.query().len, each.query().mask.is_some());
        grouped(follow_ups.iter().enumerate().filter(may_weigh).collect(), kind)
            .map(Self::new)
            .collect()
    }

    fn new(mut asked: Group<'a, FollowUp>) -> Self {
        asked.sort_by_key(|each| !each.1.needs_mass);
        let needed = asked.partition_point(|each| each.1.needs_mass);
        let of_one = |(owner, each): (usize, &(_, &FollowUp))| {
            (0..each.1.probes.len()).map(move |probe| (owner, probe))
        };
        let probes: Vec<_> = asked.iter().enumerate().flat_map(of_one).collect();
        // The number of winners is about Poisson. One that is missed costs a transfer.
        let expected: f64 = asked.iter().map(|each| each.1.expected_winners).sum();
        let most = probes.len().min(most_rows(asked[0].1.query().len));
        let measured = ((expected + expected.sqrt()).ceil() as usize + 1).min(most);
        Self { asked, needed, probes, measured }
    }

    pub fn arguments<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let (asked, fields) = (self.asked.iter().map(|each| each.1), PyDict::new(py));
        let probes = self.probes.iter().map(|&(owner, probe)| self.asked[owner].1.probes[probe]);
        let most_sent = asked.clone().map(|each| each.sent().count()).max().unwrap_or(0);
        let mut sent = Vec::with_capacity(most_sent * asked.len());
        for (count, each) in (1..).zip(asked.clone()) {
            sent.extend(each.sent().map(i64::from));
            sent.resize(count * most_sent, sent.last().copied().unwrap_or_default());
        }
        fields.set_item("rows", array(py, asked.clone().map(|each| each.query().row as i64)))?;
        fields.set_item("width", self.asked[0].1.query().len)?;
        fields.set_item("needed", self.needed)?;
        fields.set_item("sent", sent.into_pyarray(py))?;
        fields.set_item("masks", masks(py, asked.clone().map(FollowUp::query))?)?;
        fields.set_item("ceilings", array(py, asked.clone().map(FollowUp::ceiling)))?;
        fields.set_item("scales", array(py, asked.map(|each| each.scale as f32)))?;
        fields.set_item("measured", self.measured)?;
        fields.set_item("owners", array(py, self.probes.iter().map(|probe| probe.0 as i64)))?;
        fields.set_item("tokens", array(py, probes.clone().map(|probe| i64::from(probe.token))))?;
        fields.set_item(
            "levels",
            array(py, probes.clone().map(|probe| probe.logit.unwrap_or(f32::NAN))),
        )?;
        fields.set_item("bars", array(py, probes.map(|probe| probe.bar)))?;
        Ok(fields)
    }

    /// Takes the parts that Python's `weigh` returns, in its order.
    pub fn read(&self, words: &mut Words, findings: &mut [Findings]) -> PyResult<()> {
        let (needed, masses): (&[f32], &[f32]) =
            (words.take(self.needed)?, words.take(self.measured)?);
        let (chosen, ahead): (&[u32], &[f32]) =
            (words.take(self.measured)?, words.take(self.measured)?);
        for (each, &mass) in self.asked.iter().zip(needed) {
            findings[each.0].mass = Some(mass);
        }
        for ((&chosen, &mass), &ahead) in chosen.iter().zip(masses).zip(ahead) {
            let (owner, probe) = self.probes[chosen as usize];
            let found = &mut findings[self.asked[owner].0];
            found.mass = Some(mass);
            found.probed.push((probe, ahead));
        }
        Ok(())
    }
}
