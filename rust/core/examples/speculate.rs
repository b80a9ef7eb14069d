//! Speculative decoding from Rust: draft, forward, verify. The model is a stand-in that goes by the
//! last token.

use tokendraw_core::Result;
use tokendraw_core::sampling::noise::uniform;
use tokendraw_core::sampling::{Input, Plan, Sampler, Settings};
use tokendraw_core::speculation::drafter::{Drafter, Growth, Request};
use tokendraw_core::speculation::verify::verify;

const VOCAB_SIZE: usize = 50;

fn model(last: u32) -> Vec<f32> {
    (0..VOCAB_SIZE as u64).map(|token| -5.0 * uniform(0, last.into(), token).ln() as f32).collect()
}

fn main() -> Result<()> {
    let (prompt, settings) =
        ([1, 2, 3], Settings { temperature: 0.8, top_p: 0.95, ..Settings::default() });
    let mut sampler = Sampler::new(Plan::new(settings)?, 42, &prompt, None)?;
    let drafter = Drafter::new(VOCAB_SIZE, 1 << 20)?;
    let mut request = Request::new(&drafter).with_prompt(&prompt)?;

    let mut steps = 0;
    while let [.., last] = *sampler.history()
        && sampler.history().len() < 300
    {
        let draft = Growth::propose(&mut request, &drafter, None, 8, true)?.tree;
        let rows: Vec<_> = [last].iter().chain(draft.tokens()).map(|&token| model(token)).collect();
        let inputs: Vec<Input> = rows.iter().map(|row| row[..].into()).collect();
        let verified = verify(&mut sampler, &mut &inputs[..], &draft)?;
        request.accept(&drafter, None, &verified.tokens)?;
        steps += 1;
    }
    println!("{} tokens in {steps} steps", sampler.history().len() - prompt.len());
    Ok(())
}
