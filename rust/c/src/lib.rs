//! The C interface. It converts arguments and errors, and the core does the rest.
//!
//! The doc comments here are those of `include/tokendraw.h`. Its opening, in `cbindgen.toml`, has the
//! contract on which every function's safety rests.

#![expect(non_camel_case_types, reason = "these are C's names")]

// The header follows this order.
mod error;
mod pointers;

mod model;
mod watermark;

mod request;

mod logits;
mod sampler;

mod batch;
mod outputs;

mod running;

use std::ffi::c_char;

/// The library's version, such as "0.2.0". The string lasts for ever.
#[unsafe(no_mangle)]
pub extern "C" fn td_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

#[cfg(test)]
mod tests {
    /// With `UPDATE_HEADER=1`, this writes the header.
    #[test]
    fn the_header_is_what_cbindgen_writes() {
        let config = cbindgen::Config::from_file("cbindgen.toml").unwrap();
        let builder = cbindgen::Builder::new().with_config(config).with_src("src/lib.rs");
        let (mut header, path) = (Vec::new(), "include/tokendraw.h");
        builder.generate().unwrap().write(&mut header);
        if std::env::var_os("UPDATE_HEADER").is_some() {
            std::fs::write(path, &header).unwrap();
        }
        assert!(std::fs::read(path).unwrap() == header, "run this again with UPDATE_HEADER=1");
    }
}
