//! NVRTC's C interface, in one particular library of the several that a machine may have.

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::Path;
use std::ptr::{null, null_mut};

use super::{Version, locate};
use crate::{Error, Result};

const COMPILATION_FAILED: c_int = 6;

/// Looks up an NVRTC function, with the given types of parameters, and gives the status of a call.
macro_rules! call {
    ($library:expr, $name:expr $(, $value:expr => $ty:ty)*) => {
        ($library.0.get::<unsafe extern "C" fn($($ty),*) -> c_int>($name))
            .map(|function| function($($value),*))
            .map_err(|_| Error::Setup(format!("NVRTC has no function {}", $name)))
    };
}

fn check(status: Result<c_int>) -> Result<()> {
    match status? {
        0 => Ok(()),
        code => Err(Error::Setup(format!("NVRTC failed with error {code}"))),
    }
}

#[derive(Debug)]
pub struct Library(libloading::Library);

impl Library {
    pub fn open(file: &Path) -> Option<Self> {
        locate::open(file).map(Self)
    }

    pub fn version(&self) -> Result<Version> {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: as in `nvrtc.h`; both pointers are to live integers.
        check(unsafe {
            call!(self, "nvrtcVersion", &mut major => *mut c_int, &mut minor => *mut c_int)
        })?;
        Ok(Version(major, minor))
    }

    pub fn architectures(&self) -> Result<Vec<u32>> {
        let mut count = 0;
        // SAFETY: as in `nvrtc.h`; the pointer is to a live integer.
        check(unsafe { call!(self, "nvrtcGetNumSupportedArchs", &mut count => *mut u32) })?;
        let mut known = vec![0; count as usize];
        // SAFETY: as in `nvrtc.h`; the vector has room for the count that NVRTC has just given.
        check(unsafe { call!(self, "nvrtcGetSupportedArchs", known.as_mut_ptr() => *mut u32) })?;
        Ok(known)
    }

    /// A cubin, or for a virtual architecture PTX.
    pub fn compile(&self, source: &str, options: &[String]) -> Result<Vec<u8>> {
        let text =
            |text: &str| CString::new(text).map_err(|error| Error::Compile(error.to_string()));
        let source = text(source)?;
        let options = options.iter().map(|option| text(option));
        let options = options.collect::<Result<Vec<_>>>()?;
        let pointers: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let mut handle = null_mut();
        // SAFETY: as in `nvrtc.h`; both strings are live, and there are no headers.
        check(unsafe {
            call!(self, "nvrtcCreateProgram", &mut handle => *mut Handle,
                source.as_ptr() => *const c_char, c"kernel.cu".as_ptr() => *const c_char,
                0 => c_int, null() => Strings, null() => Strings)
        })?;
        let program = Program {
            library: self,
            handle,
        };
        // SAFETY: as in `nvrtc.h`; the program and the options are live.
        let status = unsafe {
            call!(self, "nvrtcCompileProgram", handle => Handle,
                pointers.len() as c_int => c_int, pointers.as_ptr() => Strings)
        }?;
        if status != 0 {
            let log = program.read("nvrtcGetProgramLog")?;
            let log = String::from_utf8_lossy(&log);
            let log = log.trim_end_matches('\0').trim_end();
            return Err(match status {
                COMPILATION_FAILED => Error::Compile(log.to_owned()),
                code => Error::Setup(format!("NVRTC failed with error {code}: {log}")),
            });
        }
        match program.read("nvrtcGetCUBIN")? {
            cubin if cubin.is_empty() => program.read("nvrtcGetPTX"),
            cubin => Ok(cubin),
        }
    }
}

type Handle = *mut c_void;
type Strings = *const *const c_char;

struct Program<'a> {
    library: &'a Library,
    handle: Handle,
}

impl Program<'_> {
    /// One of the program's products. Each getter has a twin that gives the size.
    fn read(&self, getter: &str) -> Result<Vec<u8>> {
        let (library, size, mut len) = (self.library, format!("{getter}Size"), 0);
        // SAFETY: as in `nvrtc.h`; the program is live, and the pointer is to a live integer.
        check(unsafe {
            call!(library, size.as_str(), self.handle => Handle, &mut len => *mut usize)
        })?;
        let mut bytes = vec![0; len];
        if len > 0 {
            // SAFETY: as in `nvrtc.h`; the vector has the size that NVRTC has just given.
            check(unsafe {
                call!(library, getter, self.handle => Handle, bytes.as_mut_ptr() => *mut u8)
            })?;
        }
        Ok(bytes)
    }
}

impl Drop for Program<'_> {
    fn drop(&mut self) {
        // SAFETY: as in `nvrtc.h`; the program is live, and is not used again.
        _ = unsafe { call!(self.library, "nvrtcDestroyProgram", &mut self.handle => *mut Handle) };
    }
}
