-- Giving back quota that a start was charged.

function window.refund(key, rule, counter, amount, receipt)
  local slot = slot_of(rule, receipt)
  if slot == slot_of(rule, counter.time) then
    counter.amount = max(0, counter.amount - amount)
  elseif counter.logged then
    local log = log_of(key, rule)
    for index = -1, -redis_call('LLEN', log), -1 do
      local time, logged = parse_entry(redis_call('LINDEX', log, index))
      if slot_of(rule, time) == slot then
        amount = min(amount, logged)
        redis_call('LSET', log, index, format_entry(time, logged - amount))
        counter.logged = counter.logged - amount
      end
      if slot_of(rule, time) <= slot then return end
    end
  end
end

-- What has already leaked cannot come back: the level may now be other messages' starts.
function bucket.refund(key, rule, counter, amount, receipt)
  local left = max(0, receipt - now) * rule.count / rule.period
  fill_to(rule, counter, max(0, bucket.used(key, rule, counter) - min(amount, left)), now)
end
