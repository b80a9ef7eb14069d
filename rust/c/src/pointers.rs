//! The host's pointers, checked as far as they can be.
//!
//! Each function here is safe if its pointer is null, or else valid for what the header says of it.

use std::any::Any;
use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};

use tokendraw_core::{Error, Result};

use crate::error::require;

/// Some bytes. Those that the library gives are UTF-8, never NULL, and followed by a NUL.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct td_text {
    pub data: *const c_char,
    pub length: usize,
}

impl td_text {
    pub(crate) unsafe fn bytes<'a>(self, name: &str) -> Result<&'a [u8]> {
        // SAFETY: see the top of the file.
        unsafe { slice(name, self.data.cast(), self.length) }
    }
}

#[inline]
fn check<T>(name: &str, pointer: *const T, count: usize) -> Result<()> {
    require!(!pointer.is_null(), "{name} must not be NULL");
    require!(pointer.is_aligned(), "{name} must be aligned to {} bytes", align_of::<T>());
    let is_possible =
        count.checked_mul(size_of::<T>()).is_some_and(|bytes| isize::try_from(bytes).is_ok());
    require!(is_possible, "{name} cannot have {count} items");
    Ok(())
}

pub unsafe fn shared<'a, T>(name: &str, pointer: *const T) -> Result<&'a T> {
    // SAFETY: see the top of the file.
    check(name, pointer, 1).map(|()| unsafe { &*pointer })
}

pub unsafe fn exclusive<'a, T>(name: &str, pointer: *mut T) -> Result<&'a mut T> {
    // SAFETY: see the top of the file.
    check(name, pointer, 1).map(|()| unsafe { &mut *pointer })
}

/// A place for a result, which may hold anything until then.
pub unsafe fn out<'a, T>(name: &str, pointer: *mut T) -> Result<&'a mut MaybeUninit<T>> {
    // SAFETY: see the top of the file.
    unsafe { exclusive(name, pointer.cast()) }
}

pub unsafe fn slice<'a, T>(name: &str, pointer: *const T, count: usize) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    // SAFETY: see the top of the file.
    check(name, pointer, count).map(|()| unsafe { std::slice::from_raw_parts(pointer, count) })
}

/// The same, for a count that must be checked before anything is read or copied.
pub unsafe fn limited<'a, T>(
    name: &str,
    pointer: *const T,
    count: usize,
    most: usize,
) -> Result<&'a [T]> {
    require!(count <= most, "{name} may have {most} items, got {count}");
    // SAFETY: see the top of the file.
    unsafe { slice(name, pointer, count) }
}

pub unsafe fn out_slice<'a, T>(
    name: &str,
    pointer: *mut T,
    count: usize,
) -> Result<&'a mut [MaybeUninit<T>]> {
    if count == 0 {
        return Ok(&mut []);
    }
    check(name, pointer, count)?;
    // SAFETY: see the top of the file.
    Ok(unsafe { std::slice::from_raw_parts_mut(pointer.cast(), count) })
}

/// For a struct whose first field is its size. It reads no other.
pub unsafe fn check_size<T>(name: &str, pointer: *const T) -> Result<()> {
    // SAFETY: see the top of the file.
    let (size, known) = (*unsafe { shared(name, pointer.cast::<usize>()) }?, size_of::<T>());
    require!(size == known, "{name}.size must be {known}, the size of the struct, got {size}");
    Ok(())
}

pub unsafe fn sized<'a, T>(name: &str, pointer: *const T) -> Result<&'a T> {
    // SAFETY: see the top of the file.
    unsafe { check_size(name, pointer).and_then(|()| shared(name, pointer)) }
}

/// A string that ends with a NUL, unless it is null.
pub unsafe fn optional_string<'a>(name: &str, pointer: *const c_char) -> Result<Option<&'a str>> {
    // SAFETY: see the top of the file.
    let text = (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_str());
    text.transpose().map_err(|_| Error::Invalid(format!("{name} must be UTF-8")))
}

pub fn new_handle<T>(value: T) -> *mut T {
    Box::into_raw(Box::new(value))
}

pub unsafe fn free_handle<T>(handle: *mut T) {
    if !handle.is_null() {
        // SAFETY: it came from `new_handle`, and the host uses it no more.
        _ = catch_unwind(AssertUnwindSafe(|| drop(unsafe { Box::from_raw(handle) })));
    }
}

/// Owns what the host's pointers point to, until it is cleared or dropped.
#[derive(Default)]
pub struct Lent(Vec<Box<dyn Any>>);

impl Lent {
    pub fn list<T: 'static>(&mut self, items: Vec<T>) -> *const T {
        if items.is_empty() {
            return std::ptr::null();
        }
        let pointer = items.as_ptr();
        self.0.push(Box::new(items));
        pointer
    }

    /// Hosts step through pointers, so that the struct can grow.
    pub fn pointers<T: 'static>(&mut self, items: Vec<T>) -> *const *const T {
        let (count, first) = (items.len(), self.list(items));
        self.list((0..count).map(|place| first.wrapping_add(place)).collect())
    }

    pub fn text(&mut self, text: &str) -> td_text {
        let data = match text {
            "" => c"".as_ptr(),
            _ => self.list([text.as_bytes(), b"\0"].concat()).cast(),
        };
        td_text { data, length: text.len() }
    }
}
