//! The names that `inject` leaves in manifests. Users have stored them, so none may change.

/// The "mark": an annotation on each object that `inject` changed or added. Its value, the
/// "record", is JSON that holds what `--remove` needs.
pub(super) const MARK: &str = "failopen/injected";

/// The name of the sidecar's container.
pub(super) const NAME: &str = "failopen";

/// The new name of the webhook's own port, once the proxy has taken over its old name.
pub(super) const DIRECT_PORT: &str = "failopen-direct";

/// The label on a standby's pods. Its value is the name of their Service.
pub(crate) const STANDBY_LABEL: &str = "failopen/standby";
