/// Wraps `fields` with a right checksum, so that the fuzzer gets past it.
pub fn sealed(tag: &[u8; 8], version: u32, fields: &[u8]) -> Vec<u8> {
    let mut bytes = [tag, &version.to_le_bytes()[..], fields].concat();
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    bytes
}
