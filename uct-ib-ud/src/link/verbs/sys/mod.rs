//! libibverbs' types and functions: loaded at run time, or with the `linked` feature, linked.
//!
//! A library must export every function listed here. `post_send`, `post_recv`, `poll_cq` and
//! `req_notify_cq` are inline in C, and are reached through `ibv_context::ops` instead.

use std::ffi::{c_int, c_void};
use std::path::Path;

#[cfg(not(feature = "linked"))]
#[allow(dead_code, nonstandard_style, clippy::all, clippy::undocumented_unsafe_blocks)]
mod bindings;

#[cfg(not(feature = "linked"))]
pub use bindings::*;
#[cfg(feature = "linked")]
pub use ibverbs_sys::*;

macro_rules! library {
    ($(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        /// The functions of one verbs library, valid for as long as this lives.
        pub struct Library {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            _loaded: Option<libloading::Library>,
        }

        impl Library {
            pub fn load(path: &Path) -> Result<Self, libloading::Error> {
                // SAFETY: the path names a verbs library, whose initialisers ask nothing of us
                // and whose functions have the types that `verbs.h` declares.
                unsafe {
                    let loaded = libloading::Library::new(path)?;
                    Ok(Self { $($name: *loaded.get(stringify!($name))?,)* _loaded: Some(loaded) })
                }
            }

            /// The system's libibverbs.
            #[cfg(feature = "linked")]
            pub fn system() -> Result<Self, libloading::Error> {
                Ok(Self { $($name,)* _loaded: None })
            }

            /// The system's libibverbs.
            #[cfg(not(feature = "linked"))]
            pub fn system() -> Result<Self, libloading::Error> {
                Self::load(Path::new("libibverbs.so.1"))
            }
        }
    };
}

library! {
    fn ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    fn ibv_free_device_list(*mut *mut ibv_device);
    fn ibv_get_device_name(*mut ibv_device) -> *const std::ffi::c_char;
    fn ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    fn ibv_close_device(*mut ibv_context) -> c_int;
    fn ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    fn ibv_query_port(*mut ibv_context, u8, *mut _compat_ibv_port_attr) -> c_int;
    fn _ibv_query_gid_ex(*mut ibv_context, u32, u32, *mut ibv_gid_entry, u32, usize) -> c_int;
    fn ibv_query_pkey(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
    fn ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
    fn ibv_ack_async_event(*mut ibv_async_event);
    fn ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    fn ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    fn ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, c_int) -> *mut ibv_mr;
    fn ibv_dereg_mr(*mut ibv_mr) -> c_int;
    fn ibv_create_ah(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
    fn ibv_destroy_ah(*mut ibv_ah) -> c_int;
    fn ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    fn ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    fn ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int)
        -> *mut ibv_cq;
    fn ibv_destroy_cq(*mut ibv_cq) -> c_int;
    fn ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    fn ibv_ack_cq_events(*mut ibv_cq, std::ffi::c_uint);
    fn ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    fn ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    fn ibv_query_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int, *mut ibv_qp_init_attr) -> c_int;
    fn ibv_destroy_qp(*mut ibv_qp) -> c_int;
}

/// The accessors behind which `ibverbs-sys` keeps these fields.
#[cfg(not(feature = "linked"))]
impl ibv_wc {
    #[inline]
    pub fn wr_id(&self) -> u64 {
        self.wr_id
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.byte_len as usize
    }

    #[inline]
    pub fn error(&self) -> Option<(ibv_wc_status::Type, u32)> {
        (self.status != ibv_wc_status::IBV_WC_SUCCESS).then_some((self.status, self.vendor_err))
    }
}
