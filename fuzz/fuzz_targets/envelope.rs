/// Wraps `fields` with a right checksum, so that the fuzzer gets past it.
pub fn sealed(tag: &[u8; 8], fields: &[u8]) -> Vec<u8> {
    let mut bytes = [tag, &1u32.to_le_bytes()[..], fields].concat();
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    bytes
}
