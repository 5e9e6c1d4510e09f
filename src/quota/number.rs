//! The numbers in a quota's text, such as `100`, `10_000`, `1.5k` or `0.5`.

use crate::error::quoted;

const MAX_DECIMALS: usize = 9;

/// A fraction in its lowest terms. A numerator that is too large has saturated.
pub(super) struct Number {
    pub(super) numerator: u64,
    pub(super) denominator: u32,
}

impl Number {
    /// `respell` puts a corrected number back in its context, for the message.
    pub(super) fn parse(text: &str, respell: impl Fn(&str) -> String) -> Result<Self, String> {
        let thousands = text.strip_suffix('k').map(|digits| (digits, 1_000));
        let millions = text.strip_suffix('m').map(|digits| (digits, 1_000_000));
        let (digits, scale) = thousands.or(millions).unwrap_or((text, 1));
        let respell = |corrected: String| respell(&(corrected + &text[digits.len()..]));
        let digits = digits.trim().replace('_', "");

        let groups: Vec<_> =
            digits.split(|c: char| c.is_whitespace() || ".,'".contains(c)).collect();
        if looks_like_thousands(&groups) {
            let respelled = respell(groups.concat());
            return Err(format!(
                "a separator in a number is ambiguous; write digits only: {respelled}"
            ));
        }
        let (whole, decimals) = digits.split_once(['.', ',']).unwrap_or((&digits, ""));
        let all_digits = format!("{whole}{decimals}");
        if !is_digits(&all_digits) {
            let example = respell("10".into());
            return Err(format!(
                "{} is not a whole number or a decimal, as in {example}",
                quoted(text)
            ));
        }
        if digits.contains(',') {
            return Err(format!(
                "a comma is ambiguous; if it is a decimal point, write {}",
                respell(digits.replace(',', "."))
            ));
        }
        if decimals.len() > MAX_DECIMALS {
            return Err(format!("a number has at most {MAX_DECIMALS} decimals"));
        }
        let numerator = all_digits.parse().unwrap_or(u128::MAX).saturating_mul(scale);
        Ok(Self::reduced(numerator, 10_u32.pow(decimals.len() as u32)))
    }

    fn reduced(mut numerator: u128, mut denominator: u32) -> Self {
        for factor in [2, 5] {
            while denominator.is_multiple_of(factor) && numerator.is_multiple_of(factor.into()) {
                (numerator, denominator) = (numerator / u128::from(factor), denominator / factor);
            }
        }
        Self { numerator: numerator.try_into().unwrap_or(u64::MAX), denominator }
    }
}

/// `1.000` is a thousand in some countries and one in others. `0.125` is a fraction everywhere.
fn looks_like_thousands(groups: &[&str]) -> bool {
    let [first, rest @ ..] = groups else { return false };
    let is_thousands = |group: &&str| group.len() == 3 && is_digits(group);
    is_digits(first) && !first.starts_with('0') && !rest.is_empty() && rest.iter().all(is_thousands)
}

fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}
