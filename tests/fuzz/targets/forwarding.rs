#![no_main]

use std::net::IpAddr;

use http::{HeaderValue, Request};
use tower_quota::{key::Proxies, test_util::RequestExt};

fn client(proxies: &Proxies, header: &'static str, lines: &[u8]) -> Option<IpAddr> {
    let mut request = Request::new(()).with_peer([10, 0, 0, 1]);
    for line in lines.split(|&byte| byte == b'\n') {
        request.headers_mut().append(header, HeaderValue::from_bytes(line).unwrap());
    }
    proxies.clone().header(header).unwrap().client_address(&request.into_parts().0)
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let is_sendable = |byte: &u8| !byte.is_ascii_control() || b"\t\n".contains(byte);
    let junk: Vec<u8> = bytes.iter().copied().filter(is_sendable).collect();
    for proxies in [Proxies::cidrs(["10.0.0.0/8"]).unwrap(), Proxies::hops(1)] {
        for (header, appended) in [
            ("x-forwarded-for", ", 203.0.113.7"),
            ("forwarded", ", for=203.0.113.7"),
            ("x-real-ip", "\n203.0.113.7"),
        ] {
            client(&proxies, header, &junk);
            let proxied = [&junk, appended.as_bytes()].concat();
            assert_eq!(client(&proxies, header, &proxied), Some([203, 0, 113, 7].into()));
        }
    }
});
