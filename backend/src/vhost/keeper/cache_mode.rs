//! Decides whether a guest's writes must be durable before they complete.
//!
//! A driver that is offered FLUSH and declines it may take each completed write to be durable (virtio 1.2,
//! section 5.2.6.2). One that is never offered FLUSH may not. A backend sees only what the driver has accepted,
//! so the two differ only in their front ends.
//!
//! Firecracker hides FLUSH from its guest unless the drive has `cache_type: Writeback`, and asks for no protocol
//! feature but CONFIG. A front end that asks for more, as QEMU does, is taken to pass our offer on.
//!
//! The worker's vhost-user library does not show it the protocol features, so the keeper tells it the mode.

use vhost::vhost_user::VhostUserProtocolFeatures as ProtocolFeatures;
use vhost::vhost_user::message::{FrontendReq, VhostUserConfig, VhostUserConfigFlags};
use virtio_bindings::virtio_blk::VIRTIO_BLK_F_FLUSH;
use vm_memory::ByteValued;

use super::message::Message;
use crate::vhost::virtio::config::WRITEBACK_AT;

/// Firecracker takes the first of these, and its vhost-user code is prepared for the second.
const FIRECRACKER_FEATURES: ProtocolFeatures =
    ProtocolFeatures::CONFIG.union(ProtocolFeatures::REPLY_ACK);

/// The message that sets the worker's mode for a driver with these features. Returns `None` if the
/// default, writeback, holds for every driver of this front end.
pub fn message(protocol_features: u64, driver_features: u64) -> Option<Message> {
    let protocol_features = ProtocolFeatures::from_bits_truncate(protocol_features);
    let may_hide_flush = FIRECRACKER_FEATURES.contains(protocol_features);
    // Without CONFIG, the worker would refuse the message. Such a front end cannot learn the disk's size either.
    if may_hide_flush || !protocol_features.contains(ProtocolFeatures::CONFIG) {
        return None;
    }

    let is_writeback = driver_features & (1 << VIRTIO_BLK_F_FLUSH) != 0;
    let offset = u32::try_from(WRITEBACK_AT).expect("the configuration space is small");
    let field = VhostUserConfig::new(offset, 1, VhostUserConfigFlags::WRITABLE);
    let body = [field.as_slice(), &[u8::from(is_writeback)]].concat();
    Some(Message::new(FrontendReq::SET_CONFIG, body))
}
